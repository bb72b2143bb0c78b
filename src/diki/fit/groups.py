"""Which examples are left out together.

An image judged against its own copy, or against another of the same patient, flatters the accuracy
and shuts the gate. Groups depend on what is stored alone, so they come out the same in whatever
steps the images arrived.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from diki.data.groups import originals
from diki.data.origins import Origins
from diki.encode.features import Features, Shares
from diki.errors import listed
from diki.fit.copies import find_copies
from diki.task.examples import example_id, strata


class Grouping(NamedTuple):
    """The first two have a number from 0 for each image."""

    pictures: Tensor  # copies of one picture share it
    groups: Tensor  # the user's group, or else the picture
    twins: Tensor  # pairs of rows that show one picture under different labels


def find_groups(
    features: Features,
    shares: Shares,
    targets: Tensor,
    origins: Sequence[Origins],
    given: Tensor,
) -> Grouping:
    """`given` is the number of each image's group from the user, or 0.

    A likeness never joins two groups of the user's, or a few chance ones would join them all.
    """
    classes = strata(targets)
    copies, twins = find_copies(features, shares, classes)
    first: dict[tuple[int, str], int] = {}
    exported = [
        (row, first.setdefault((target, name), row))
        for row, (target, its) in enumerate(zip(classes.tolist(), origins, strict=True))
        for name in originals(its)
    ]
    links = torch.cat([copies, torch.tensor(exported, dtype=torch.long).view(-1, 2)])
    pictures = _connected(links, len(targets))
    of_picture = torch.zeros_like(given).scatter_reduce(0, pictures, given, "amax")[pictures]
    given = torch.where(given > 0, given, of_picture)
    groups = torch.where(given > 0, given, -pictures).unique(return_inverse=True)[1]
    pictures = torch.stack([groups, pictures]).unique(dim=1, return_inverse=True)[1]
    return Grouping(pictures, groups, twins)


def count_by_class(targets: Tensor, numbers: Tensor) -> Tensor:
    """How many different `numbers` the images of each class have."""
    rows, classes = targets.nonzero().T if targets.ndim > 1 else (slice(None), targets)
    return torch.stack([classes, numbers[rows]]).unique(dim=1)[0].bincount()


def contradictions(
    digests: Tensor, targets: Tensor, origins: Sequence[Origins], twins: Tensor
) -> list[str]:
    """A warning that names the pictures, and the twins, that come under several labels."""
    labelled = torch.stack([digests, strata(targets)]).unique(dim=1)[0]
    torn = torch.isin(digests, labelled[1:][labelled[1:] == labelled[:-1]]).nonzero()[:, 0]
    rows = torch.cat([torn[digests[torn].argsort(stable=True)], twins.flatten()]).tolist()
    shown = dict.fromkeys(
        origins[row][0].path if origins[row] else example_id(int(digests[row])) for row in rows
    )
    if not shown:
        return []
    return [
        "These pictures, or near-copies of them, are there under more than one label: "
        f"{listed(list(shown), 6)}. Give each under its right label alone."
    ]


def _connected(links: Tensor, count: int) -> Tensor:
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    graph = coo_array((np.ones(len(links)), links.numpy().T), shape=(count, count))
    return torch.from_numpy(connected_components(graph, directed=False)[1]).long()
