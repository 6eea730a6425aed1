"""Gemma 4's audio encoder: log-mel features, two strided convolutions and a causal conformer."""

import math
import warnings
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ailia_kernels import reference
from ailia_loaders.gguf.file import GGUFFile
from ailia_loaders.media.audio import SAMPLE_RATE, AudioMedia, import_torchaudio
from ailia_py.models.layers import RMSNorm
from ailia_py.models.weights import Weights
from ailia_py.pauses import with_pauses

from .layers import Clamped, check_waveform, convolution, layer_norm
from .settings import Settings

__all__ = ["Gemma4AudioPreprocessor", "Gemma4AudioTower", "log_mel"]

PIECE = 30 * SAMPLE_RATE  # the longest clip that the model was trained on
_FRAME, _HOP, _FFT = 320, 160, 512
_SHORTEST = _HOP + 1  # samples that make one frame
_MEL_FLOOR = 1e-3
_FRAMES_A_TOKEN = 4
_WINDOW = 12  # a position sees itself and 11 earlier ones
_SCORE_CAP = 50.0
_EPS = 1e-6  # older files wrongly say 1e-5


class Gemma4AudioPreprocessor:
    """Cuts a recording into independent pieces of 30 seconds."""

    def __init__(self, file: GGUFFile, image_tokens: int | None) -> None:
        pass

    def layout(self, audio: AudioMedia) -> list[str | int]:
        whole, rest = divmod(audio.samples, PIECE)
        tokens = whole * _count_tokens(PIECE) + (_count_tokens(rest) if rest else 0)
        return ["<|audio>", tokens, "<audio|>"]

    def count_pieces(self, audio: AudioMedia) -> int:
        return math.ceil(audio.samples / PIECE)

    def pieces(self, audio: AudioMedia) -> Iterator[Tensor]:
        return audio.pieces(PIECE)


def _count_tokens(samples: int) -> int:
    frames = max(0, samples - _SHORTEST) // _HOP + 1
    return math.ceil(frames / _FRAMES_A_TOKEN)


def log_mel(waveform: Tensor, bins: int = 128) -> Tensor:
    """[..., samples] at 16 kHz to float32 [..., frames, bins]. Too few samples are padded."""
    padded = F.pad(waveform.float(), (_FRAME // 2, max(0, _SHORTEST - waveform.shape[-1])))
    # The extra sample of each frame served pre-emphasis, and still decides their number.
    frames = padded.unfold(-1, _FRAME + 1, _HOP)[..., :-1]
    window = torch.hann_window(_FRAME, device=waveform.device)
    magnitudes = torch.fft.rfft(frames * window, _FFT).abs()
    functional = import_torchaudio().functional
    with warnings.catch_warnings(action="ignore"):  # the lowest triangle is empty, as in training
        filters = functional.melscale_fbanks(_FFT // 2 + 1, 0, SAMPLE_RATE / 2, bins, SAMPLE_RATE)
    return torch.log(magnitudes @ filters.to(magnitudes) + _MEL_FLOOR)


def _delayed(x: Tensor, count: int) -> list[Tensor]:
    """Views of x [..., time, width] from 0, 1, ... steps earlier, with zeros before the start."""
    padded = F.pad(x, (0, 0, count - 1, 0))
    return [padded.narrow(-2, count - 1 - delay, x.shape[-2]) for delay in range(count)]


class Subsampling(nn.Module):
    """Halves time and frequency, on [batch, time, frequency, channels]."""

    def __init__(self, w: Weights, name: str, inputs: int) -> None:
        super().__init__()
        self.channels = math.prod(w.info(f"{name}.weight").shape[:1])
        self.conv = convolution(w, name, (self.channels, inputs, 3, 3), stride=2, padding=1)
        self.norm = layer_norm(w, f"{name}.norm", _EPS, self.channels, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.norm(self.conv(x.movedim(-1, 1)).movedim(1, -1)))


class CausalDepthwise(nn.Module):
    def __init__(self, w: Weights, name: str, width: int) -> None:
        super().__init__()
        taps = w.info(f"{name}.weight").shape[-1:]
        self.weight = w.parameter(f"{name}.weight", (width, *taps))

    def forward(self, x: Tensor) -> Tensor:
        taps = self.weight.T.flip(0).contiguous()
        total = torch.zeros_like(x)
        for earlier, tap in zip(_delayed(x, len(taps)), taps, strict=True):
            total.addcmul_(earlier, tap)
        return total


class LocalAttention(nn.Module):
    """Attention over the last 12 positions. Hook `scores` or `weights` to see or replace them."""

    def __init__(self, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.scores = nn.Identity()  # [..., time, heads, distance]
        self.weights = nn.Identity()  # their softmax

    def forward(self, queries: Tensor, keys: Tensor, values: Tensor, by_distance: Tensor) -> Tensor:
        """Three [..., time, width], and the keys [12, width] that stand for each distance."""

        def split(x: Tensor) -> Tensor:
            return x.unflatten(-1, (self.heads, -1))

        q = split(queries.float())
        scores = torch.stack([(q * split(k)).sum(-1) for k in _delayed(keys.float(), _WINDOW)], -1)
        scores = scores + torch.einsum("...hc,dhc->...hd", q, split(by_distance.float()))
        time = torch.arange(queries.shape[-2], device=q.device)
        visible = torch.arange(_WINDOW, device=q.device) <= time[:, None, None]
        edit = getattr(self, "scores", None)  # not in an earlier release's pickle
        scores = reference.mask_scores(reference.soft_cap(scores, _SCORE_CAP), visible, edit)
        weights = self.weights(scores.softmax(-1))
        mixed = torch.zeros_like(q)
        for v, weight in zip(_delayed(values.float(), _WINDOW), weights.split(1, -1), strict=True):
            mixed.addcmul_(split(v), weight)
        return mixed.flatten(-2).to(values.dtype)


class Block(nn.Module):
    def __init__(self, w: Weights, settings: Settings) -> None:
        super().__init__()
        heads, head_size = settings.heads(head_multiple=2)
        width, hidden = heads * head_size, settings.size("feed_forward_length")
        self.ffn_norm = w.rms_norm("ffn_norm", _EPS, width)
        self.ffn_up = Clamped(w, "ffn_up", (hidden, width))
        self.ffn_down = Clamped(w, "ffn_down", (width, hidden))
        self.ffn_post_norm = w.rms_norm("ffn_post_norm", _EPS, width)

        self.attn_pre_norm = w.rms_norm("attn_pre_norm", _EPS, width)
        self.attn_q = Clamped(w, "attn_q", (width, width))
        self.attn_k = Clamped(w, "attn_k", (width, width))
        self.attn_v = Clamped(w, "attn_v", (width, width))
        self.attn_k_rel = w.linear("attn_k_rel", (width, width))
        self.per_dim_scale = w.parameter("per_dim_scale.weight", (head_size,))  # after softplus
        self.attention = LocalAttention(heads)
        self.attn_out = Clamped(w, "attn_out", (width, width))
        self.attn_post_norm = w.rms_norm("attn_post_norm", _EPS, width)

        # The file's names for these two norms are the reverse of transformers'.
        self.conv_norm = w.rms_norm("conv_norm", _EPS, width)
        self.conv_pw1 = Clamped(w, "conv_pw1", (2 * width, width))
        self.conv_dw = CausalDepthwise(w, "conv_dw", width)
        settings.accept("conv_kernel_size", self.conv_dw.weight.shape[-1])
        self.norm_conv = w.rms_norm("norm_conv", _EPS, width)
        self.conv_pw2 = Clamped(w, "conv_pw2", (width, width))

        self.ffn_norm_1 = w.rms_norm("ffn_norm_1", _EPS, width)
        self.ffn_up_1 = Clamped(w, "ffn_up_1", (hidden, width))
        self.ffn_down_1 = Clamped(w, "ffn_down_1", (width, hidden))
        self.ffn_post_norm_1 = w.rms_norm("ffn_post_norm_1", _EPS, width)
        self.ln2 = w.rms_norm("ln2", _EPS, width)

    def forward(self, x: Tensor, distances: Tensor) -> Tensor:
        u = self.ffn_down(F.silu(self.ffn_up(self.ffn_norm(x))))
        x = x.add(self.ffn_post_norm(u), alpha=0.5)
        x = x + self.attn_post_norm(self._attend(self.attn_pre_norm(x), distances))
        u = self.conv_dw(F.glu(self.conv_pw1(self.conv_norm(x))))
        x = x + self.conv_pw2(F.silu(self.norm_conv(u)))
        u = self.ffn_down_1(F.silu(self.ffn_up_1(self.ffn_norm_1(x))))
        return self.ln2(x.add(self.ffn_post_norm_1(u), alpha=0.5))

    def _attend(self, u: Tensor, distances: Tensor) -> Tensor:
        scale = self.per_dim_scale.float() / (math.sqrt(len(self.per_dim_scale)) * math.log(2))
        q = self.attn_q(u) * scale.repeat(self.attention.heads)
        k = self.attn_k(u).float() * math.log2(1 + math.e)
        return self.attn_out(self.attention(q, k, self.attn_v(u), self.attn_k_rel(distances)))


def _distance_embeddings(like: Tensor) -> Tensor:
    """Sines, then cosines, of each distance in the window: [12, width]."""
    half = like.shape[-1] // 2
    frequencies = 10_000.0 ** (-torch.arange(half, device=like.device) / max(half - 1, 1))
    angles = torch.arange(_WINDOW, device=like.device)[:, None] * frequencies
    return torch.cat([angles.sin(), angles.cos()], -1).to(like.dtype)


class Gemma4AudioTower(nn.Module):
    """A waveform [..., samples] at 16 kHz to embeddings [..., tokens, width], 25 a second."""

    def __init__(self, w: Weights) -> None:
        super().__init__()
        settings, a = Settings(w.file, "audio"), w.at("a")
        width, self.mel_bins = settings.size("embedding_length"), settings.size("num_mel_bins")
        first = Subsampling(a, "conv1d.0", inputs=1)
        second = Subsampling(a, "conv1d.1", inputs=first.channels)
        self.conv1d = nn.Sequential(first, second)
        features = math.ceil(self.mel_bins / 4) * second.channels
        self.input_projection = a.linear("input_projection", (width, features))
        count = settings.size("block_count")
        self.blk = nn.ModuleList(Block(a.at(f"blk.{i}"), settings) for i in range(count))
        encoded = a.info("pre_encode.out.weight").shape[:1]
        self.pre_encode = nn.ModuleDict({"out": a.linear("pre_encode.out", (*encoded, width))})
        self.output_norm = RMSNorm(None, _EPS)
        shape = (settings.size("projection_dim"), *encoded)
        self.mm = nn.ModuleDict({"input_projection": w.linear("mm.a.input_projection", shape)})

    def forward(self, waveform: Tensor) -> Tensor:
        check_waveform(waveform)
        like = self.get_parameter("conv1d.0.conv.weight")
        mel = log_mel(waveform.to(like.device), self.mel_bins).to(like.dtype)
        x = self.conv1d(mel.reshape(-1, *mel.shape[-2:], 1)).flatten(-2)
        x = self.input_projection(x.reshape(*waveform.shape[:-1], *x.shape[1:]))
        distances = _distance_embeddings(like=x)
        for block in with_pauses(self.blk):
            x = block(x, distances)
        return self.mm["input_projection"](self.output_norm(self.pre_encode["out"](x)))
