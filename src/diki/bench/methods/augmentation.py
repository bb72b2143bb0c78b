"""Random crops and flips of decoded images."""

import random

import torch
import torch.nn.functional as F
from torch import Tensor


def crop_and_flip(pixels: Tensor, seeds: list[int], *, least_area: float, flip: bool) -> Tensor:
    """Each image's draw comes from its own seed, so batching and sharding do not change it."""
    size = pixels.shape[1]
    changed = []
    for image, seed in zip(pixels, seeds, strict=True):
        draw = random.Random(seed)
        area, aspect = draw.uniform(least_area, 1), (4 / 3) ** draw.uniform(-1, 1)
        height, width = (
            min(max(round(size * (area * ratio) ** 0.5), 1), size) for ratio in (aspect, 1 / aspect)
        )
        top, left = draw.randint(0, size - height), draw.randint(0, size - width)
        crop = image[top : top + height, left : left + width].permute(2, 0, 1)
        crop = F.interpolate(crop[None].float(), (size, size), mode="bicubic")[0]
        crop = crop.round().clamp(0, 255).byte().permute(1, 2, 0)
        changed.append(crop.flip(1) if flip and draw.random() < 0.5 else crop)
    return torch.stack(changed)
