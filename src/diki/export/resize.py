"""Redo `Preprocessing.scaled` in tensor operations, since Pillow cannot be traced.

Pillow filters the rows, rounds to bytes, and then filters the columns. Here each of the two is a
matrix product. It gives all but a few of Pillow's bytes, as no runtime's own resizing promises to.
From version 13 on, Pillow takes a tall image's columns first, and so rounds otherwise.

All is in float32, with no integer division, since browsers and older runtimes lack the rest.
"""

from collections.abc import Callable

import torch
from PIL.Image import Resampling
from torch import Tensor

from diki.data.images import MAX_ASPECT, Preprocessing
from diki.errors import DikiError

_FIXED_POINT = 2**22  # Pillow's weights are whole multiples of one over this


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
    shortest = torch.minimum(*(length_of(image, axis) for axis in (0, 1)))
    planes = image.permute(2, 0, 1).float()
    planes = _as_bytes(planes @ _filter(image, 1, shortest, preprocessing).T)
    planes = _as_bytes(_filter(image, 0, shortest, preprocessing) @ planes)
    return planes.permute(1, 2, 0)


def _filter(image: Tensor, axis: int, shortest: Tensor, preprocessing: Preprocessing) -> Tensor:
    """Weigh each source pixel in each scaled one, along one axis: (size, length)."""
    size, length = preprocessing.sides[1 - axis], length_of(image, axis)
    kept, target = length, torch.tensor(float(size))
    if preprocessing.shorter_side:
        kept = torch.minimum(length, MAX_ASPECT * shortest)
        target = ((preprocessing.shorter_side * kept + 0.5) / shortest).floor()
    stride, margin = kept / target, ((target - size) / 2).floor()
    centres = ((length - kept) / 2).floor() + (margin + _middles(size)) * stride
    distances = (_middles(image.shape[axis]) - centres[:, None]).abs()
    weights = _KERNELS[preprocessing.resample](distances / stride.clamp(min=1))
    return (weights / weights.sum(1, keepdim=True) * _FIXED_POINT).round() / _FIXED_POINT


def _middles(pixels: int) -> Tensor:
    return torch.arange(pixels).float() + 0.5


def length_of(image: Tensor, axis: int) -> Tensor:
    """Give an axis's length as a tensor, so that the trace fixes no size."""
    return torch.scalar_tensor(image.shape[axis], dtype=torch.float32)


def _as_bytes(x: Tensor) -> Tensor:
    return (x + 0.5).floor().clamp(0, 255)
