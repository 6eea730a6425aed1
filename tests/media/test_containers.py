"""A recording is read whole or refused, whatever holds it."""

import functools
import re
import struct
import sys
from contextlib import suppress

import av
import numpy as np
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st

from ailia_loaders import media as media_package
from ailia_loaders.errors import InvalidInputError, MediaBufferError
from ailia_loaders.media import audio, mp3, open_audio
from support.recordings import encode, mux, tone

FRAGMENTS = {"movflags": "empty_moov", "frag_duration": "200000", "piped": True}
COMPRESSED = {
    "m4a": functools.partial(mux, format="ipod", codec="aac"),
    "m4a, lossless": functools.partial(mux, format="ipod", codec="alac"),
    "mp4 from a browser": functools.partial(mux, format="mp4", codec="aac", **FRAGMENTS),
    "webm": functools.partial(mux, format="webm", codec="libopus", cluster_time_limit="200"),
    "webm from a browser": functools.partial(
        mux, format="webm", codec="libopus", cluster_time_limit="200", piped=True
    ),
    "pcm in matroska": functools.partial(mux, format="matroska", codec="pcm_f32le", piped=True),
    "mp3 in wav": functools.partial(mux, format="wav", codec="libmp3lame"),
    "flac in ogg": functools.partial(mux, format="ogg", codec="flac", page_duration="200000"),
    "opus": functools.partial(mux, format="ogg", codec="libopus", page_duration="200000"),
    "vorbis": functools.partial(encode, format="OGG"),
    "aac": functools.partial(mux, format="adts", codec="aac"),
    "alac in caf": functools.partial(mux, format="caf", codec="alac"),
    "mp3": functools.partial(mux, format="mp3", codec="libmp3lame"),
    "mp3 without id3": functools.partial(encode, format="MP3"),
    "flac": functools.partial(encode, format="FLAC"),
    "flac from a pipe": functools.partial(mux, format="flac", codec="flac", piped=True),
}
WRITERS = {
    **COMPRESSED,
    "w64 from a pipe": functools.partial(mux, format="w64", codec="pcm_s16le", piped=True),
    "wav from a pipe": functools.partial(mux, format="wav", codec="pcm_s16le", piped=True),
    **{
        name.lower(): functools.partial(encode, format=name)
        for name in ("WAV", "RF64", "W64", "AIFF", "CAF", "AU")
    },
}
ID3V1 = b"TAG" + b"A title".ljust(125, b"\0")
ID3V2 = b"ID3\3\0\0\0\0\0\x14" + b"TIT2\0\0\0\x0a\0\0\0A title\0\0"
APE = b"APETAGEX" + struct.pack("<4I8x", 2000, 32, 0, 0)


@functools.cache
def recording(kind, rate=48000, hertz=440):
    gain = 0.95 if kind == "mp3" else 1  # LAME's own, at this bit rate
    return WRITERS[kind](tone(rate, 1, hertz) / gain, rate)


def decode(data):
    media = open_audio(data)
    signal = media.decode().numpy()
    assert len(signal) == media.samples
    return signal


def assert_tones(signal, *pitches):
    """A second of each, in order. A codec may add a little silence around it."""
    assert 0 <= len(signal) / 16000 - len(pitches) < 0.08 * len(pitches)
    for part, hertz in zip(np.array_split(signal, len(pitches)), pitches, strict=True):
        assert np.abs(np.fft.rfft(part[2000:10000])).argmax() * 2 == hertz
        assert np.square(part).sum() == pytest.approx(16000 * 0.5**2 / 2, rel=0.1)


@pytest.mark.parametrize("kind", WRITERS)
def test_each_container_is_decoded(kind):
    assert_tones(decode(recording(kind)), 440)


@pytest.mark.parametrize("kind", WRITERS)
def test_joined_files_are_all_read(kind):
    first, second = recording(kind), recording(kind, 24000, 1000)
    assert_tones(decode(first + first + second), 440, 440, 1000)


def test_a_chain_of_ogg_codecs():
    chain = recording("opus") + recording("vorbis", 24000, 1000) + recording("flac in ogg")
    assert_tones(decode(chain), 440, 1000, 440)


def test_a_stream_of_short_wav_files_has_no_seams():
    signal = tone(24000)
    stream = b"".join(encode(part, 24000) for part in np.split(signal, 50))
    np.testing.assert_allclose(decode(stream), decode(encode(signal, 24000)), atol=1e-6)


@pytest.mark.parametrize("kind", ["wav", "aiff", "mp3", "mp3 without id3", "flac", "vorbis", "aac"])
@pytest.mark.parametrize("tag", [ID3V1, ID3V2, APE], ids=["id3v1", "id3v2", "ape"])
def test_a_tag_at_the_end_is_not_audio(kind, tag):
    assert np.array_equal(decode(recording(kind) + tag), decode(recording(kind)))


@pytest.mark.parametrize("kind", ["mp3", "mp3 without id3", "flac", "wav", "aac"])
def test_joined_files_with_tags(kind):
    assert_tones(decode((ID3V2 + recording(kind) + ID3V1) * 2), 440, 440)
    assert_tones(decode((recording(kind) + ID3V1) * 2), 440, 440)


@pytest.mark.parametrize("kind", ["mp3", "flac", "vorbis", "m4a", "webm"])
def test_zeros_after_a_compressed_file_are_not_audio(kind):
    assert np.array_equal(decode(recording(kind) + bytes(9000) + ID3V1), decode(recording(kind)))


def test_an_mp3_with_a_cover_in_its_last_tag():
    size = struct.pack("<4I8x", 2000, 9032, 1, 1 << 31)
    tag = b"APETAGEX" + size + b"\xa5" * 9000 + b"APETAGEX" + size
    assert np.array_equal(decode(recording("mp3") + tag + ID3V1), decode(recording("mp3")))


@pytest.mark.parametrize("junk", [bytes(2000), b"junk" * 20], ids=["zeros", "text"])
def test_an_id3_tag_that_misstates_its_size(junk):
    assert_tones(decode(ID3V2 + junk + recording("mp3 without id3")), 440)


@pytest.mark.parametrize("first", ["mp3", "flac", "vorbis", "m4a", "webm"])
@pytest.mark.parametrize("second", ["wav", "mp3", "opus"])
def test_joined_files_of_two_formats(first, second):
    assert_tones(decode(recording(first) + recording(second, 24000, 1000)), 440, 1000)


@pytest.mark.parametrize("second", ["mp3", "flac", "opus", "m4a"])
def test_another_format_after_a_wav_is_not_played_as_noise(second):
    with pytest.raises(MediaBufferError, match="another format"):
        open_audio(recording("wav") + recording(second))


def test_an_mp3_that_libsndfile_stops_reading_is_refused():
    first, second = (
        mux(tone(rate), rate, "mp3", "libmp3lame", write_xing="0", id3v2_version="0")
        for rate in (44100, 22050)
    )
    too_few_frames = bytearray(recording("mp3"))
    struct.pack_into(">I", too_few_frames, too_few_frames.index(b"Info") + 8, 5)
    for data in (first + second[:1000], too_few_frames):
        with pytest.raises(MediaBufferError, match="changes its rate"):
            open_audio(data)


def test_without_the_media_extra(monkeypatch):
    files = {kind: recording(kind) for kind in WRITERS}
    monkeypatch.setitem(sys.modules, "av", None)
    monkeypatch.delitem(sys.modules, "ailia_loaders.media.ffmpeg", raising=False)
    monkeypatch.delattr(media_package, "ffmpeg", raising=False)
    for kind in ("wav from a pipe", "rf64", "mp3", "flac", "flac from a pipe", "vorbis", "opus"):
        assert_tones(decode(files[kind] * 2), 440, 440)
    for kind in ("m4a", "webm", "aac", "mp3 in wav", "flac in ogg"):
        with pytest.raises(MediaBufferError, match=r'pip install "\.\[media\]"'):
            open_audio(files[kind])


# Where the size of the samples stands after a marker, how, and what it counts besides.
SIZE_FIELDS = {
    "WAV": (b"data", 4, "<I", 0),
    "RF64": (b"ds64", 16, "<Q", 0),
    "W64": (b"data", 16, "<Q", 24),
    "AIFF": (b"SSND", 4, ">I", 8),
    "CAF": (b"data", 4, ">Q", 4),
    "AU": (b".snd", 8, ">I", 0),
}


@pytest.mark.parametrize("format", SIZE_FIELDS)
@settings(max_examples=25)
@given(frames=st.sampled_from([0, 320]) | st.integers(0, 1990), seed=st.integers(0, 99))
def test_a_header_that_counts_too_few_samples(format, frames, seed):
    signal = np.random.default_rng(seed).uniform(-1, 1, 2000) * (seed % 3) / 2
    data = bytearray(whole := encode(signal, 16000, format, "PCM_16"))
    marker, offset, layout, besides = SIZE_FIELDS[format]
    struct.pack_into(layout, data, data.index(marker) + offset, 2 * frames + besides)
    if format == "WAV":
        struct.pack_into("<I", data, 4, 36 + 2 * frames)
    assert np.array_equal(decode(data), decode(whole))


def test_mp3_in_a_wav_of_size_0():
    data = bytearray(recording("mp3 in wav"))
    struct.pack_into("<I", data, data.index(b"data") + 4, 0)
    assert_tones(decode(data), 440)


@pytest.mark.parametrize("padding", [b"\0", b""])
def test_chunks_after_the_samples_are_not_audio(padding):
    odd = encode(tone(16000)[:999], 16000, subtype="PCM_U8")[: 44 + 999]
    chunks = b"cue \4\0\0\0\0\0\0\0" + b"iXML\3\0\0\0abc\0" + b"LIST\4\0\0\0INFO"
    assert len(decode(odd + padding + chunks)) == 999
    with pytest.raises(MediaBufferError, match="no samples"):
        open_audio(encode(np.zeros(0), 16000) + chunks)


def test_a_second_chunk_of_samples_is_refused():
    with pytest.raises(MediaBufferError, match="second chunk"):
        open_audio(recording("wav") + recording("wav")[36:])


def test_a_flac_that_counts_too_few_samples():
    data = bytearray(recording("flac"))
    data[22:26] = (320).to_bytes(4)
    assert_tones(decode(data), 440)


@pytest.mark.parametrize(
    "kind", ["m4a", "mp4 from a browser", "webm", "flac in ogg", "opus", "vorbis", "mp3", "flac"]
)
@pytest.mark.parametrize("share", [0.5, 0.9])
def test_a_cut_off_file_is_refused(kind, share):
    data = recording(kind)
    with pytest.raises(
        MediaBufferError, match="cut off" if kind == "m4a" else "cut off|not valid|no audio"
    ):
        open_audio(data[: int(len(data) * share)])


@pytest.mark.parametrize("kind", COMPRESSED)
def test_damage_never_shortens_a_recording(kind):
    data = recording(kind)

    @settings(max_examples=12)
    @given(st.integers(len(data) // 3, len(data) * 2 // 3), st.sampled_from([b"\0", b"\xa5"]))
    def check(place, byte):
        with suppress(MediaBufferError):
            assert open_audio(data[:place] + byte * 700 + data[place + 700 :]).seconds > 0.99

    check()


def test_a_missing_ogg_page_is_refused():
    pages = re.split(b"(?=OggS)", recording("opus"))
    with pytest.raises(MediaBufferError, match="page is missing"):
        open_audio(b"".join(pages[:-3] + pages[-2:]))


def test_a_capture_of_a_live_stream_begins_anywhere():
    pages = re.split(b"(?=OggS)", recording("opus"))[1:]
    assert 0.7 < open_audio(b"".join(pages[:2] + pages[3:])).seconds < 0.9
    assert 0.7 < open_audio(recording("mp3")[1000:-100]).seconds < 1


def test_a_pause_in_the_clock_is_no_damage():
    assert_tones(decode(mux(tone(48000), 48000, "webm", "libopus", pause=3)), 440)


def test_the_duration_limit_covers_joined_and_unsized_files(monkeypatch):
    monkeypatch.setattr(audio, "MAX_SECONDS", 1.5)
    for kind in ("wav", "webm from a browser"):
        with pytest.raises(InvalidInputError, match="limit"):
            open_audio(recording(kind) * 2)


@pytest.mark.parametrize("format", sorted(soundfile.available_formats().keys() - {"RAW", "SD2"}))
def test_every_format_of_libsndfile_is_read(format):
    media = open_audio(encode(tone(8000), 8000, format))
    assert media.seconds >= 1 or format == "XI"  # which has one rate
    assert media.decode().max() == pytest.approx(0.5, abs=0.06)


def test_a_playlist_does_not_open_the_file_that_it_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.mp3").write_bytes(recording("mp3"))
    concat = b"ffconcat version 1.0\nfile other.mp3\n"
    (tmp_path / "list").write_bytes(concat)
    with av.open("list") as unguarded:
        assert unguarded.streams.audio
    hls = b"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nother.mp3\n#EXT-X-ENDLIST\n"
    for playlist in (concat, hls, ID3V2 + concat):
        with pytest.raises(MediaBufferError, match="it is not"):
            open_audio(playlist)


def test_an_unlisted_container_is_not_opened():
    with pytest.raises(MediaBufferError, match="it is not"):
        open_audio(mux(tone(48000), 48000, "nut", "pcm_s16le"))


def test_with_open_length_lets_libsndfile_read_joined_mp3_files(tmp_path):
    data = recording("mp3 without id3")
    assert mp3.with_open_length(data, 48000) is None
    (path := tmp_path / "joined.mp3").write_bytes(mp3.with_open_length(data * 2, 48000))
    assert len(soundfile.read(path, 200_000)[0]) >= 96_000
