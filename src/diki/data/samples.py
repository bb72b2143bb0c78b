"""The demo's images. The digits and photos ship with scikit-learn; the dials are drawn."""

import math
import random

import numpy as np
from PIL import Image, ImageDraw
from sklearn.datasets import load_digits, load_sample_image

Pairs = list[tuple[Image.Image, str]]
_READINGS = {"low": (200, 235), "normal": (255, 285), "high": (305, 340)}  # degrees, clockwise


def digits(per_class: int, *, skip: int = 0) -> Pairs:
    """Handwritten digits of 8 × 8 pixels (Alpaydin and Kaynak, UCI), in ink on white."""
    scans = load_digits()
    pairs = []
    for digit in range(10):
        for ink in scans.images[scans.target == digit][skip : skip + per_class]:
            page = 255 - np.pad(ink, 2) * 255 / 16
            pairs.append((Image.fromarray(page.astype(np.uint8)), str(digit)))
    return pairs


def photos() -> dict[str, np.ndarray]:
    return {name: load_sample_image(name) for name in ("china.jpg", "flower.jpg")}


def dials(per_class: int, *, seed: int) -> Pairs:
    draw = random.Random(seed)
    return [
        (_dial(draw.uniform(*angles), draw), reading)
        for reading, angles in _READINGS.items()
        for _ in range(per_class)
    ]


def _dial(angle: float, draw: random.Random) -> Image.Image:
    image = Image.new("RGB", (224, 224), tuple(draw.randint(40, 200) for _ in range(3)))
    pen = ImageDraw.Draw(image)
    x, y, radius = draw.randint(90, 134), draw.randint(90, 134), draw.randint(60, 88)

    def at(degrees: float, reach: float) -> tuple[float, float]:
        turn = math.radians(degrees)
        return x + reach * radius * math.cos(turn), y + reach * radius * math.sin(turn)

    pen.circle((x, y), radius, fill="ivory", outline="black", width=4)
    for tick in range(180, 361, 20):
        pen.line([at(tick, 0.8), at(tick, 0.95)], fill="black", width=2)
    pen.line([(x, y), at(angle, 0.8)], fill="firebrick", width=5)
    pen.circle((x, y), 6, fill="black")
    return image
