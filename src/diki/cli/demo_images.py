"""The demo's images. The digits and photos ship with scikit-learn; the washers are drawn."""

import math
import random

import numpy as np
from PIL import Image, ImageDraw
from sklearn.datasets import load_digits, load_sample_image

Pairs = list[tuple[Image.Image, str]]
_WRITER_APART = 20  # neighbouring scans are by one hand, and look alike


def digits(per_class: int, *, skip: int = 0) -> Pairs:
    """Load handwritten digits of 8 × 8 pixels (Alpaydin and Kaynak, UCI), in ink on white."""
    scans = load_digits()
    pairs = []
    for digit in range(10):
        for ink in scans.images[scans.target == digit][skip::_WRITER_APART][:per_class]:
            page = 255 - np.pad(ink, 2) * 255 / 16
            pairs.append((Image.fromarray(page.astype(np.uint8)), str(digit)))
    return pairs


def photos() -> dict[str, np.ndarray]:
    return {name: load_sample_image(name) for name in ("china.jpg", "flower.jpg")}


def washers(per_class: int, *, seed: int) -> Pairs:
    """Draw washers in grades that no model could guess: rust is rework, and a crack is scrap."""
    draw = random.Random(seed)
    grades = ("pass", "rework", "scrap")
    return [(_washer(grade, draw), grade) for grade in grades for _ in range(per_class)]


def _washer(grade: str, draw: random.Random) -> Image.Image:
    belt = tuple(draw.randint(20, 70) for _ in range(3))
    image = Image.new("RGB", (224, 224), belt)
    pen = ImageDraw.Draw(image)
    x, y, radius = draw.randint(95, 129), draw.randint(95, 129), draw.randint(65, 90)

    def at(turn: float, radii: float) -> tuple[float, float]:
        return x + radii * radius * math.cos(turn), y + radii * radius * math.sin(turn)

    pen.circle((x, y), radius, fill=(draw.randint(160, 220),) * 3)
    pen.circle((x, y), 0.4 * radius, fill=belt)
    turn = draw.uniform(0, math.tau)
    if grade == "rework":
        for _ in range(12):
            pen.circle(at(draw.gauss(turn, 0.4), draw.uniform(0.5, 0.9)), 4, fill="sienna")
    elif grade == "scrap":
        pen.line([at(draw.gauss(turn, 0.1), step / 10) for step in range(3, 12)], belt, width=3)
    return image
