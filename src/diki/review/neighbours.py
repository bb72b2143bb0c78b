"""A task's examples as people see them: their names, their labels, and those nearest an image."""

import torch
import torch.nn.functional as F
from PIL import Image

from diki.backbone.encoder import Features
from diki.data.images import Preprocessing, decode, digest
from diki.data.origins import example_id
from diki.data.video import is_on_disk
from diki.model.examples import Examples
from diki.model.ridge import Ridge
from diki.results import Neighbour

_CHUNK = 2048


def described(examples: Examples, row: int) -> tuple[str | None, str, str]:
    """Give an example's latest path, its id and its label."""
    path = next((origin.path for origin in examples.origins[row]), None)
    label = examples.classes.text(examples.targets[row])
    return path, example_id(int(examples.digests[row])), label


def nearest(
    examples: Examples, ridge: Ridge, features: Features, count: int
) -> list[tuple[Neighbour, ...]]:
    """Find the examples nearest to each image, by cosine in the space that the ridge reads."""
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
    """Read an example as the model saw it, unless its file is gone or now holds another picture."""
    pixels = decode(path, preprocessing).pixels if path and is_on_disk(path) else None
    if pixels is None or example_id(digest(pixels)) != identity:
        return None
    return Image.fromarray(pixels)
