"""Idefics3 and SmolVLM: SigLIP on each tile of the image, and once on the whole of it."""

import math
from collections.abc import Iterator

from PIL import Image
from torch import Tensor, nn

from ailia_loaders.gguf.file import GGUFFile
from ailia_loaders.media import ImageMedia
from ailia_py.errors import BrokenFileError, InvalidInputError
from ailia_py.models.weights import Weights

from .layers import to_pixels
from .settings import Settings
from .siglip import Siglip

__all__ = ["Idefics3Preprocessor", "Idefics3Tower"]

_EDGE = "<fake_token_around_image>"
_MAX_TILES_A_SIDE = 6  # the vocabulary's markers end at <row_6_col_6>


def _merged_patches(settings: Settings) -> int:
    """Patches along one side of a token."""
    return settings.size("projector.scale_factor")


class Idefics3Preprocessor:
    """Scales the longer side to a fixed length, then stretches both to whole tiles."""

    def __init__(self, file: GGUFFile, image_tokens: int | None) -> None:
        settings = Settings(file, "vision")
        self.tile = settings.size("image_size")
        self.tile_tokens = (
            self.tile // settings.size("patch_size") // _merged_patches(settings)
        ) ** 2
        # Older files lack the key. Every published model has four tiles.
        longest = settings.size("preproc_image_size", default=4 * self.tile)
        self.longest = min(longest, _MAX_TILES_A_SIDE * self.tile)
        if image_tokens is not None and image_tokens < self.tile_tokens:
            raise InvalidInputError(
                f"image_tokens is {image_tokens}, but this projector needs {self.tile_tokens} "
                "for one tile"
            )
        self.max_tiles = math.inf if image_tokens is None else image_tokens // self.tile_tokens

    def layout(self, image: ImageMedia) -> list[str | int]:
        _, (columns, rows) = self._plan(image)
        parts: list[str | int] = []
        newline = ""
        if rows * columns > 1:
            for row in range(1, rows + 1):
                for column in range(1, columns + 1):
                    parts += [f"{newline}{_EDGE}<row_{row}_col_{column}>", self.tile_tokens]
                    newline = "\n" if column == columns else ""
            newline = "\n\n"
        return [*parts, f"{newline}{_EDGE}<global-img>", self.tile_tokens, _EDGE]

    def pieces(self, image: ImageMedia) -> Iterator[Tensor]:
        size, (columns, rows) = self._plan(image)
        tile, lanczos = self.tile, Image.Resampling.LANCZOS
        # Three resamplings where one would do, because the model was trained on those pixels.
        whole = image.decode().resize(size, lanczos).resize((columns * tile, rows * tile), lanczos)
        if rows * columns > 1:
            for top in range(0, whole.height, tile):
                for left in range(0, whole.width, tile):
                    yield to_pixels(whole.crop((left, top, left + tile, top + tile)))
        yield to_pixels(whole.resize((tile, tile), lanczos))

    def _plan(self, image: ImageMedia) -> tuple[tuple[int, int], tuple[int, int]]:
        """The scaled size, and the tiles across and down."""
        longest = self.longest
        while True:
            size = _scale_longer_side(image.width, image.height, longest)
            across = math.ceil(max(size) / self.tile)
            stretched = _shorter_side(*size, across * self.tile)
            down = max(1, math.ceil(stretched / self.tile))
            if across == 1 or across * down + 1 <= self.max_tiles:
                return size, (across, down) if size[0] >= size[1] else (down, across)
            longest = (across - 1) * self.tile


def _shorter_side(width: int, height: int, longer: int) -> int:
    # In floats and in this order, so that it rounds as transformers does.
    aspect = width / height
    return int(longer / aspect) if width >= height else int(longer * aspect)


def _scale_longer_side(width: int, height: int, longer: int) -> tuple[int, int]:
    shorter = _shorter_side(width, height, longer)
    shorter = min(max(1, shorter + shorter % 2), longer)
    return (longer, shorter) if width >= height else (shorter, longer)


class Idefics3Tower(Siglip):
    """One tile's pixels [..., 3, size, size] in [0, 1] to embeddings [..., tokens, width]."""

    def __init__(self, w: Weights) -> None:
        super().__init__(w)
        settings = Settings(w.file, "vision")
        self.merged = _merged_patches(settings)
        if self.patches_a_side % self.merged:
            raise BrokenFileError(
                f"{w.file.path}: the scale factor {self.merged} does not divide "
                f"a tile's side of {self.patches_a_side} patches"
            )
        stacked = settings.size("embedding_length") * self.merged**2
        shape = (settings.size("projection_dim"), stacked)
        self.mm = nn.ModuleDict({"fc": w.linear("mm.model.fc", shape)})

    def forward(self, pixels: Tensor) -> Tensor:
        x = super().forward(pixels)
        # A token stacks the features of a square of patches.
        x = x.unflatten(-2, (-1, self.merged)).unflatten(-4, (-1, self.merged))
        return self.mm["fc"](x.transpose(-4, -3).flatten(-3).flatten(-3, -2))
