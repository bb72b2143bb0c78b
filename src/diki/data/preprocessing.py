"""How a picture becomes the square of pixels that a backbone reads."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from diki.data.depth import Levels, Scaler

MAX_ASPECT = 20


@dataclass(frozen=True)
class Preprocessing:
    """A backbone has its own, for zero-shot, and each task keeps the one that it learned with."""

    size: int
    shorter_side: int | None  # CLIP scales to this and crops the centre; None squashes the picture
    resample: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    levels: Levels | None = None  # for deep images; None until the task has been taught one
    verbatim: bool = False  # no colour profile, a stack's first page, and each image's own scale

    @classmethod
    def of(cls, saved: Mapping[str, Any]) -> "Preprocessing":
        """From the JSON of its fields."""
        values: dict[str, Any] = {
            key: tuple(value) if isinstance(value, list) else value for key, value in saved.items()
        }
        return cls(**values)

    def scaler(self) -> Scaler:
        return Scaler(self.levels, self.verbatim)

    def square(self, picture: Image.Image) -> np.ndarray:
        """An RGB picture as uint8 pixels, (size, size, 3). The tower normalises them."""
        if self.shorter_side is None:
            return np.array(picture.resize((self.size, self.size), self.resample))
        shortest = min(picture.size)
        # Scaled whole, a long thin picture would grow without bound.
        kept = [min(side, MAX_ASPECT * shortest) for side in picture.size]
        picture = _centre(picture, *kept)
        width, height = (int(self.shorter_side * side / shortest) for side in picture.size)
        picture = picture.resize((width, height), self.resample)
        return np.array(_centre(picture, self.size, self.size))


def _centre(picture: Image.Image, width: int, height: int) -> Image.Image:
    if picture.size == (width, height):
        return picture
    left, top = (picture.width - width) // 2, (picture.height - height) // 2
    return picture.crop((left, top, left + width, top + height))
