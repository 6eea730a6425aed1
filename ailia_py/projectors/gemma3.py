"""Gemma 3's vision encoder: SigLIP on the image stretched to a square, then average pooling."""

from collections.abc import Iterator

from PIL import Image
from torch import Tensor, nn

from ailia_loaders.gguf.file import GGUFFile
from ailia_loaders.media import ImageMedia
from ailia_py.errors import InvalidInputError
from ailia_py.models.layers import plain_linear
from ailia_py.models.weights import Weights

from .layers import to_pixels
from .settings import Settings
from .siglip import Siglip

__all__ = ["Gemma3Preprocessor", "Gemma3Tower"]


def _tokens_a_side(settings: Settings) -> int:
    cell = settings.size("patch_size") * settings.size("projector.scale_factor", default=4)
    return settings.size("image_size", multiple_of=cell) // cell


class Gemma3Preprocessor:
    def __init__(self, file: GGUFFile, image_tokens: int | None) -> None:
        settings = Settings(file, "vision")
        self.size, self.tokens = settings.size("image_size"), _tokens_a_side(settings) ** 2
        if image_tokens is not None and image_tokens < self.tokens:
            raise InvalidInputError(
                f"image_tokens is {image_tokens}, but this projector always gives {self.tokens}"
            )

    def layout(self, image: ImageMedia) -> list[str | int]:
        return ["\n\n<start_of_image>", self.tokens, "<end_of_image>\n\n"]

    def pieces(self, image: ImageMedia) -> Iterator[Tensor]:
        yield to_pixels(image.decode().resize((self.size, self.size), Image.Resampling.BILINEAR))


class Gemma3Tower(Siglip):
    """Pixels [..., 3, size, size] in [0, 1] to embeddings [..., tokens, width], row by row."""

    def __init__(self, w: Weights) -> None:
        super().__init__(w)
        settings = Settings(w.file, "vision")
        self.tokens_a_side, width = _tokens_a_side(settings), settings.size("embedding_length")
        shape = (width, settings.size("projection_dim"))  # the file holds this one transposed
        projection = w.tensor("mm.input_projection.weight", shape=shape).T.contiguous()
        norm = w.rms_norm("mm.soft_emb_norm", settings.epsilon(), width)
        self.mm = nn.ModuleDict(
            {"soft_emb_norm": norm, "input_projection": plain_linear(projection)}
        )

    def forward(self, pixels: Tensor) -> Tensor:
        squares = (self.tokens_a_side, -1)
        x = super().forward(pixels).unflatten(-2, squares).unflatten(-4, squares)
        x = x.mean((-4, -2)).flatten(-3, -2)
        return self.mm["input_projection"](self.mm["soft_emb_norm"](x))
