"""How a picture becomes the square of pixels that a backbone was trained on."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

MAX_ASPECT = 20


@dataclass(frozen=True)
class Preprocessing:
    size: int
    shorter_side: int | None  # CLIP scales to this and crops the centre; None squashes the picture
    resample: int
    mean: tuple[float, ...]
    std: tuple[float, ...]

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
