"""A task's examples as people see them: their names, their labels, and those nearest an image."""

import os
from collections.abc import Iterable

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from diki.data.batches import decode, digest
from diki.data.preprocessing import Preprocessing
from diki.encode.features import Features
from diki.results import Neighbour
from diki.task.classes import Classes
from diki.task.examples import Examples, example_id
from diki.task.head import Ridge

_CHUNK = 2048


def described(examples: Examples, row: int) -> tuple[str | None, str, str]:
    """Its latest path, its id and its label."""
    path = next((origin.path for origin in examples.origins[row]), None)
    label = label_text(examples.classes, examples.targets[row])
    return path, example_id(int(examples.digests[row])), label


def label_text(classes: Classes, target: Tensor) -> str:
    positions: Iterable[int] = target.nonzero()[:, 0].tolist() if target.ndim else [int(target)]
    return ";".join(classes.names[position] for position in positions)


def nearest(
    examples: Examples, ridge: Ridge, features: Features, count: int
) -> list[tuple[Neighbour, ...]]:
    """For each image, by cosine in the space that the ridge reads."""
    asked = F.normalize(ridge.inputs(features))
    chunks = torch.arange(len(examples)).split(_CHUNK)
    pieces = [asked @ F.normalize(ridge.inputs(examples.features[rows])).T for rows in chunks]
    cosines, rows = torch.cat(pieces, dim=1).topk(min(count, len(examples)))
    return [
        tuple(
            Neighbour(*described(examples, row), cosine) for row, cosine in zip(*its, strict=True)
        )
        for its in zip(rows.tolist(), cosines.tolist(), strict=True)
    ]


def picture_of(path: str | None, identity: str, preprocessing: Preprocessing) -> Image.Image | None:
    """An example as the model saw it, unless its file is gone or now holds another picture."""
    pixels = decode(path, preprocessing).pixels if path and os.path.isfile(path) else None  # noqa: PTH113
    if pixels is None or example_id(digest(pixels)) != identity:
        return None
    return Image.fromarray(pixels)
