"""Copies to and from a GPU that do not wait for the work queued on it. On the CPU they are free."""

from collections.abc import Callable

import torch
from torch import Tensor

__all__ = ["fetch", "follow_last_stream", "send", "staged"]

_last_streams: dict[torch.device, torch.cuda.Stream] = {}


def follow_last_stream(gpu: torch.device) -> None:
    """Order this step after the last one of any engine, which may have had another stream.

    That one can still be running: this step may read its draws, and graphs share their counters.
    """
    stream = torch.cuda.current_stream(gpu)
    if stream != (last := _last_streams.setdefault(gpu, stream)):
        stream.wait_stream(last)
        _last_streams[gpu] = stream


def staged(tensor: Tensor, device: torch.device) -> Tensor:
    """The tensor in memory that the device can read by itself, when the copy's turn comes."""
    return tensor.pin_memory() if tensor.is_cpu and device.type == "cuda" else tensor


def send(tensor: Tensor, device: torch.device) -> Tensor:
    return staged(tensor, device).to(device, non_blocking=device.type == "cuda")


def fetch(tensor: Tensor) -> Callable[[], list[int]]:
    """Start reading. The result waits for this tensor, but for nothing queued after it."""
    if not tensor.is_cuda:
        return tensor.tolist().copy  # now, since the next replay overwrites it
    copy = tensor.to("cpu", non_blocking=True)
    arrived = torch.cuda.current_stream(tensor.device).record_event()

    def read() -> list[int]:
        arrived.synchronize()
        return copy.tolist()

    return read
