"""Redo `Preprocessing.scaled` in tensor operations, since Pillow cannot be traced.

Pillow filters the rows, rounds to bytes, and then filters the columns. Here each of the two is a
matrix product. It gives all but a few of Pillow's bytes, as no runtime's own resizing promises to.
From version 13 on, Pillow takes a tall image's columns first, and so rounds otherwise.

It has no float64 and no integer division, which browsers and older runtimes lack.
"""

from collections.abc import Callable

import torch
from PIL.Image import Resampling
from torch import Tensor

from diki.data.images import MAX_ASPECT, Preprocessing
from diki.errors import DikiError


def _bicubic(x: Tensor) -> Tensor:
    """Keys's kernel, with a = -1/2."""
    near, far = (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2
    return torch.where(x < 1, near, far * (x < 2))


_KERNELS: dict[int, Callable[[Tensor], Tensor]] = {
    Resampling.BILINEAR: lambda x: (1 - x).relu(),
    Resampling.BICUBIC: _bicubic,
}


def scaled(image: Tensor, preprocessing: Preprocessing) -> Tensor:
    """Resize a uint8 image from (height, width, 3) to the sides of `preprocessing`."""
    if preprocessing.resample not in _KERNELS:
        raise DikiError(
            f"The backbone scales images with Pillow's filter {preprocessing.resample}, and only "
            "bilinear and bicubic can be exported. Learn the task on another backbone."
        )
    planes = image.permute(2, 0, 1).float()
    planes = _as_bytes(planes @ _filter(image, 1, preprocessing).T)
    planes = _as_bytes(_filter(image, 0, preprocessing) @ planes)
    return planes.permute(1, 2, 0)


def _filter(image: Tensor, axis: int, preprocessing: Preprocessing) -> Tensor:
    """Weigh each source pixel in each scaled one, along one axis: (size, length).

    The middle `kept` pixels are scaled to `target`, and the middle `size` of those remain. Places
    are whole numbers, in units of 1 / (2·target) source pixels, since a runtime may compute floats
    in 16 bits.
    """
    size, length = preprocessing.sides[1 - axis], length_of(image, axis)
    kept, target = length, torch.tensor(size)
    start = margin = torch.tensor(0)
    if preprocessing.shorter_side:
        shortest = torch.minimum(length, length_of(image, 1 - axis))
        kept = torch.minimum(length, MAX_ASPECT * shortest)
        target = _floor(preprocessing.shorter_side * kept, shortest)
        start, margin = _floor(length - kept, 2), _floor(target - size, 2)
    centres = 2 * start * target + (2 * (margin + torch.arange(size)) + 1) * kept
    places, reach = (2 * torch.arange(image.shape[axis]) + 1) * target, 2 * kept.maximum(target)
    distances = (places - centres[:, None]).abs().minimum(2 * reach).float() / reach.float()
    weights = _KERNELS[preprocessing.resample](distances)
    return weights / weights.sum(1, keepdim=True)


def length_of(image: Tensor, axis: int) -> Tensor:
    """Give an axis's length as a tensor, so that the trace fixes no size."""
    return torch.scalar_tensor(image.shape[axis], dtype=torch.long)


def _floor(whole: Tensor, by: Tensor | int) -> Tensor:
    return ((whole.float() + 0.5) / by).floor().long()


def _as_bytes(x: Tensor) -> Tensor:
    return (x + 0.5).floor().clamp(0, 255)
