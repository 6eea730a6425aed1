import sys
from contextlib import suppress

import numpy as np
import pytest
import torch
import torchaudio
from hypothesis import given
from hypothesis import strategies as st

from ailia_loaders.errors import InvalidInputError, MediaBufferError, UnsupportedError
from ailia_loaders.media import open_audio, sndfile
from support.recordings import encode, tone


def error_from_tone(source, seconds=1.0):
    signal = open_audio(source).decode()
    assert (signal.dtype, signal.shape) == (torch.float32, (16000 * seconds,))
    return np.abs(signal.numpy() - tone(16000, seconds))[400:-400].max()


@pytest.mark.parametrize("subtype", ["PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE"])
@pytest.mark.parametrize("rate", [8000, 11025, 16000, 44100, 48000, 192_000])
def test_any_depth_and_rate_gives_mono_16k(rate, subtype):
    stereo = np.stack([1.5 * tone(rate), 0.5 * tone(rate)], 1)
    tolerance = 0.015 if subtype == "PCM_U8" else 1e-3
    assert error_from_tone(encode(stereo, rate, subtype=subtype)) < tolerance


@pytest.mark.parametrize("rate", [7999, 11127, 22254, 44101, 95_999])
def test_odd_rates_keep_their_pitch_and_length(rate):
    signal = open_audio(encode(tone(rate), rate)).decode()
    assert abs(len(signal) - 16000) <= 4
    assert torch.fft.rfft(signal, 16000).abs().argmax() == 440


@pytest.mark.parametrize(
    ("format", "subtype", "tolerance"),
    [("FLAC", None, 1e-3), ("MP3", None, 0.02), ("OGG", "VORBIS", 0.04), ("OGG", "OPUS", 0.04)],
)
def test_compressed_formats_across_blocks(monkeypatch, tmp_path, format, subtype, tolerance):
    monkeypatch.setattr(sndfile, "BLOCK_VALUES", 5000)
    (path := tmp_path / "音声.WAV").write_bytes(encode(tone(48000), 48000, format, subtype))
    assert error_from_tone(path) < tolerance


def test_six_channels():
    assert error_from_tone(encode(np.stack([tone(48000)] * 6, 1), 48000)) < 1e-3


def test_files_written_to_a_pipe_state_no_length():
    wav = bytearray(encode(tone(16000), 16000))
    wav[4:8] = wav[40:44] = b"\xff" * 4
    flac = bytearray(encode(tone(16000), 16000, "FLAC"))
    flac[22:26] = bytes(4)
    assert error_from_tone(wav) < 1e-3
    assert error_from_tone(flac) < 1e-3


@pytest.mark.parametrize("loud_first", [False, True])
@pytest.mark.parametrize(("rate", "channels"), [(44100, 1), (48000, 2), (22050, 2), (8000, 1)])
def test_a_variable_rate_mp3_without_a_length_is_read_whole(rate, channels, loud_first):
    loud = np.random.default_rng(0).uniform(-0.5, 0.5, (rate, channels))
    signal = np.concatenate([loud, 0 * loud] if loud_first else [0 * loud, loud])
    data = encode(signal, rate, "MP3", bitrate_mode="VARIABLE", compression_level=0.1)
    bare = data[data.index(data[:2], data.index(b"LAME") + 36) :]  # from the second frame
    for tag in (b"", b"ID3\3\0\0\0\0\1\0" + bytes(128)):
        media = open_audio(tag + bare)
        assert 2 <= media.seconds < 2.25  # the encoder's delay and padding are no longer known
        assert len(media.decode()) == media.samples


def test_joined_mp3_files_are_read_whole():
    assert 2 <= open_audio(encode(tone(44100), 44100, "MP3") * 2).seconds < 2.25


@given(
    st.sampled_from([8000, 16000, 22050, 44100, 48000]),
    st.integers(3, 9000),
    st.integers(300, 4000),
    st.integers(50, 5000),
)
def test_pieces_join_to_the_whole_signal_resampled_at_once(rate, frames, block, size):
    signal = torch.rand(frames, generator=torch.Generator().manual_seed(frames)) - 0.5
    whole = torchaudio.transforms.Resample(rate, 16000, lowpass_filter_width=16)(signal)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sndfile, "BLOCK_VALUES", block)
        media = open_audio(encode(signal.numpy(), rate, subtype="FLOAT"))
        pieces = list(media.pieces(size))
    assert all(len(piece) == size for piece in pieces[:-1])
    assert len(whole) - media.samples in (0, 1)
    torch.testing.assert_close(torch.cat(pieces), whole[: media.samples], atol=1e-5, rtol=0)


def test_waveforms_of_any_type_and_layout():
    signal = tone(8000)
    waveforms = [
        signal,
        signal.tolist(),
        torch.tensor(signal, requires_grad=True),
        np.stack([signal] * 2),
        np.stack([signal] * 2, 1),
        (signal * 2**15).astype(np.int16),
        (signal * 2**31).astype(np.int32),
        (signal * 128 + 128).round().astype(np.uint8),
    ]
    for waveform in waveforms:
        assert error_from_tone((waveform, 8000)) < 0.01
    assert open_audio((signal, 8000)).digest != open_audio((signal, 16000)).digest


def test_a_waveform_is_copied():
    signal = tone(16000).astype(np.float32)
    media = open_audio((signal, 16000))
    signal[:] = 0
    assert error_from_tone(media) < 1e-6


def test_overshoot_is_clipped():
    data = encode(np.array([1.5, -2.0, 0.25]), 16000, subtype="FLOAT")
    assert open_audio(data).decode().tolist() == [1, -1, 0.25]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (encode(np.zeros(0), 16000), "no samples"),
        ((np.zeros(0), 16000), "no samples"),
        ((np.zeros((2, 3, 4)), 16000), "one or two axes"),
        (([1, 2, 3], 16000), "int64"),
        ((np.array([0, np.nan]), 16000), "one is nan"),
        ((tone(16000) * 32767, 16000), r"belong in \[-1, 1\]"),
        (encode(tone(16000, 3), 16000, "FLAC")[:9000], "damaged|cut off"),
        (encode(tone(44100, 3), 44100, "MP3")[:9000], "cut off"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_audio_names_the_cause(source, cause):
    with pytest.raises(MediaBufferError, match=cause):
        open_audio(source).decode()


@pytest.mark.parametrize("rate", [0, -1, 1.5, float("nan"), "16000", None, 10**7])
def test_bad_rates(rate):
    with pytest.raises(InvalidInputError, match=r"rate|Hz"):
        open_audio((tone(16000), rate))


def test_the_duration_limit_comes_from_the_header():
    flac = bytearray(encode(tone(16000), 16000, "FLAC"))
    flac[22:26] = (16000 * 7200).to_bytes(4)
    with pytest.raises(MediaBufferError, match="cut off after 16,000 of its 115,200,000"):
        open_audio(flac)
    flac[22:26] = (16000 * 7201).to_bytes(4)
    with pytest.raises(InvalidInputError, match="limit of 7,200 s"):
        open_audio(flac)


@pytest.mark.parametrize("format", ["WAV", "FLAC", "MP3", "OGG"])
def test_damage_gives_a_signal_or_our_error(format):
    data = encode(tone(8000, 0.3), 8000, format)

    @given(
        st.integers(0, 60) | st.integers(0, len(data)),
        st.binary(min_size=1, max_size=2),
        st.booleans(),
    )
    def check(place, junk, cut):
        damaged = data[:place] + (b"" if cut else junk + data[place + len(junk) :])
        with suppress(MediaBufferError, InvalidInputError):
            media = open_audio(damaged)
            if media.seconds < 30:
                assert len(media.decode()) == media.samples

    check()


def test_a_torchaudio_that_does_not_import_is_explained(monkeypatch):
    monkeypatch.setitem(sys.modules, "torchaudio", None)
    with pytest.raises(UnsupportedError, match=r"torchaudio.*\+cpu"):
        open_audio((tone(8000), 8000)).decode()


def test_the_default_dtype_does_not_matter():
    sound = open_audio((np.sin(np.arange(4410) / 9), 44_100))
    usual = sound.decode()
    torch.set_default_dtype(torch.float64)
    try:
        signal = sound.decode()
    finally:
        torch.set_default_dtype(torch.float32)
    torch.testing.assert_close(signal, usual)
