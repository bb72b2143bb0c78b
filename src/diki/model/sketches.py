"""Knowing a picture again after it was saved with loss, scaled, mirrored or given a quarter turn.

Features cannot do that: a texture at half its size is as far from itself as from its neighbours.
So each training image leaves a sketch, which is its mean colour and a few sums, with fixed signs,
over a 16 × 16 copy of it. The distance between two sketches is about that between those copies, as
the root mean square of their difference in grey levels.
"""

import hashlib
from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

SKETCH = 64  # numbers in one; all are zero if it is not known
TURNS = 8  # four quarter turns, and their mirror images

_GRID = 16
# Luma, and chroma at a quarter of its weight, since JPEG keeps little of it.
_YCC = torch.tensor([[0.299, 0.587, 0.114], [-0.042, -0.083, 0.125], [0.125, -0.105, -0.02]])
# A copy's distance is below three bars. The first two have a value for a copy of the same size,
# and one for a scaled copy.
_LOSS = 120, 400  # over the shorter side in pixels: how far saving and scaling move a sketch
_LEAST_LOSS = 0.8
_OF_CROWD = 0.15, 0.35  # of the distance to the fifth nearest: a fixed camera's frames are all near
_CROWD = 5
_OF_CONTRAST = 0.5  # two flat pictures are near each other without being one
_CHUNK = 2**24  # distances at a time


def sketch(pixels: np.ndarray) -> bytes:
    """Sketch a picture. Bytes are kept, since many small tensors would fragment the heap."""
    return _sketched(_small(torch.from_numpy(pixels)[None]))[0].numpy().tobytes()


def stacked_sketches(sketches: Sequence[bytes]) -> Tensor:
    """Make a row of each sketch, or of zeros where it is empty."""
    joined = bytearray().join(each or bytes(2 * SKETCH) for each in sketches)
    return torch.from_numpy(np.frombuffer(joined, np.float16).reshape(-1, SKETCH))


def turned_sketches(pixels: Tensor) -> Tensor:
    """Sketch a batch of pictures in all their turns: (pictures, `TURNS`, `SKETCH`)."""
    small = _small(pixels)
    turns = [each.rot90(turn, (2, 3)) for each in (small, small.flip(3)) for turn in range(4)]
    return _sketched(torch.stack(turns, dim=1).flatten(0, 1)).unflatten(0, (-1, TURNS))


def originals_of(turned: Tensor, sides: Tensor, known: Tensor, known_sides: Tensor) -> Tensor:
    """Find the row of `known` that each image is a copy of, or −1, by its `turned_sketches`.

    The sides are each image's shorter one, in pixels.
    """
    rows = _matches(turned.flatten(0, 1), sides.repeat_interleave(TURNS), known, known_sides)
    rows = rows.view(-1, TURNS)
    return rows.gather(1, (rows >= 0).byte().argmax(1, keepdim=True))[:, 0]


def _matches(sketches: Tensor, sides: Tensor, known: Tensor, known_sides: Tensor) -> Tensor:
    usable = known.any(1).nonzero()[:, 0]
    if not len(usable) or not len(sketches):
        return torch.full((len(sketches),), -1)
    candidates, crowd = known[usable].float(), min(_CROWD, len(usable))
    nearest = [
        torch.cdist(chunk.float(), candidates).topk(crowd, largest=False)
        for chunk in sketches.split(max(_CHUNK // len(usable), 1))
    ]
    gaps, rows = (torch.cat(each) for each in zip(*nearest, strict=True))
    rows = usable[rows[:, 0]]
    is_same_size = sides == known_sides[rows]
    bar = (torch.where(is_same_size, *_LOSS) / sides.minimum(known_sides[rows])).clamp(_LEAST_LOSS)
    bar = bar.minimum(_OF_CONTRAST * sketches[:, len(_YCC) :].float().norm(dim=1))
    if crowd > 1:
        bar = bar.minimum(torch.where(is_same_size, *_OF_CROWD) * gaps[:, -1])
    return rows.where(gaps[:, 0] < bar, -1)


def _small(pixels: Tensor) -> Tensor:
    planes = pixels.permute(0, 3, 1, 2).float()
    return F.interpolate(planes, (_GRID, _GRID), mode="bilinear", antialias=True)


def _sketched(small: Tensor) -> Tensor:
    """`small` is (pictures, 3, grid, grid)."""
    colours = _YCC @ (small.flatten(2) - 127.5)
    means = colours.mean(2, keepdim=True)
    return torch.cat([means[..., 0], (colours - means).flatten(1) @ _signs()], dim=1).half()


@cache
def _signs() -> Tensor:
    """The signs come from a hash, since stored sketches outlive any generator of random numbers."""
    shape = len(_YCC) * _GRID**2, SKETCH - len(_YCC)
    stream = hashlib.shake_128(b"diki sketch").digest(shape[0] * shape[1])
    signs = (torch.tensor([*stream]) % 2 * 2 - 1).view(shape)
    return signs / (_GRID * shape[1] ** 0.5)
