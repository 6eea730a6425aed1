"""The SigLIP vision tower: a plain transformer over the patches of a square image."""

import torch
from torch import Tensor, nn

from ailia_py.models.weights import Weights
from ailia_py.pauses import with_pauses

from .layers import Attention, check_pixels, convolution, gelu_of, layer_norm
from .settings import Settings

__all__ = ["Siglip"]


class Block(nn.Module):
    def __init__(self, w: Weights, settings: Settings) -> None:
        super().__init__()
        self.heads, head_size = settings.heads()
        width, eps = self.heads * head_size, settings.epsilon()
        self.ln1 = layer_norm(w, "ln1", eps, width)
        self.attn_q = w.linear("attn_q", (width, width))
        self.attn_k = w.linear("attn_k", (width, width))
        self.attn_v = w.linear("attn_v", (width, width))
        self.attention = Attention(w, scale=head_size**-0.5)
        self.attn_out = w.linear("attn_out", (width, width))

        up, down = "ffn_up", "ffn_down"
        if w.info("ffn_up.weight").shape[-1:] != (width,):  # older converters swapped the names
            up, down = down, up
        hidden = w.info(f"{up}.weight").shape[:1]
        self.ln2 = layer_norm(w, "ln2", eps, width)
        self.ffn_up = w.linear(up, (*hidden, width))
        self.ffn_down = w.linear(down, (width, *hidden))

    def forward(self, x: Tensor) -> Tensor:
        u = self.ln1(x)
        projections = (self.attn_q, self.attn_k, self.attn_v)
        q, k, v = (project(u).unflatten(-1, (self.heads, -1)) for project in projections)
        x = x + self.attn_out(self.attention(q, k, v))
        return x + self.ffn_down(gelu_of(self.ffn_up, self.ln2(x)))


class Siglip(nn.Module):
    """Pixels [..., 3, size, size] in [0, 1] to features [..., rows, columns, width]."""

    def __init__(self, w: Weights) -> None:
        super().__init__()
        settings = Settings(w.file, "vision")
        width, patch = settings.size("embedding_length"), settings.size("patch_size")
        self.image_size = settings.size("image_size")
        self.image_mean = settings.colour("image_mean")
        self.image_std = settings.colour("image_std", above=1e-4)
        self.patches_a_side = self.image_size // patch

        w = w.at("v")
        self.patch_embd = convolution(w, "patch_embd", (width, 3, patch, patch), stride=patch)
        self.position_embd = w.parameter("position_embd.weight", (self.patches_a_side**2, width))
        count = settings.size("block_count")
        self.blk = nn.ModuleList(Block(w.at(f"blk.{i}"), settings) for i in range(count))
        self.post_ln = layer_norm(w, "post_ln", settings.epsilon(), width)

    def forward(self, pixels: Tensor) -> Tensor:
        check_pixels(pixels, self.image_size, self.image_size)
        pixels = pixels.to(self.position_embd.device)
        mean, std = pixels.new_tensor([self.image_mean, self.image_std])[..., None, None]
        patches = self.patch_embd(((pixels - mean) / std).to(self.position_embd.dtype))
        x = patches.flatten(-2).mT.contiguous() + self.position_embd
        for block in with_pauses(self.blk):
            x = block(x)
        return torch.unflatten(self.post_ln(x), -2, (self.patches_a_side, -1))
