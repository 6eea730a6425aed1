"""A test tone, and audio files written by libsndfile or by FFmpeg."""

import io

import av
import numpy as np
import soundfile


def tone(rate, seconds=1.0, hertz=440):
    return 0.5 * np.sin(2 * np.pi * hertz * np.arange(round(rate * seconds)) / rate)


def encode(signal, rate, format="WAV", subtype=None, **options):
    buffer = io.BytesIO()
    soundfile.write(buffer, signal, rate, subtype, format=format, **options)
    return buffer.getvalue()


class _Pipe:
    """Cannot seek, so a header is never filled in."""

    def __init__(self, buffer):
        self.write = buffer.write


def mux(signal, rate, format, codec, piped=False, pause=0, **options):
    """The mono `signal` as FFmpeg writes it. Its clock skips `pause` seconds half way."""
    buffer = io.BytesIO()
    with av.open(_Pipe(buffer) if piped else buffer, "w", format, options=options) as container:
        track = container.add_stream(codec, rate, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.float32(signal)[None], "flt", "mono")
        frame.sample_rate, frame.pts = rate, 0
        packets = [*track.encode(frame), *track.encode(None)]
        for packet in packets[len(packets) // 2 :]:
            packet.pts = packet.dts = packet.pts + round(pause / packet.time_base)
        container.mux(packets)
    return buffer.getvalue()
