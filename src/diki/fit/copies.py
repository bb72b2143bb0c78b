"""Groups of near-copies (bursts, video frames, files saved again) within each class.

A group is left out whole. Otherwise an image would be judged against its own copy, and both the
accuracy and the gate's threshold would read too high. Groups depend on the stored features alone,
so they come out the same in whatever steps the images arrived.
"""

import numpy as np
import torch
from torch import Tensor

from diki.encode.features import Features, Shares
from diki.fit.solve import column_scales

_NEIGHBOUR = 6  # the classmate, counted from the nearest, that shows how far apart pictures are
_SHARE_OF_ITS_GAP = 0.4
_SHARE_OF_USUAL_GAP = 0.2
_LEAST_COSINE = 0.98  # or each look of a class with several would pass for one burst
_WINDOW = 1024


def find_groups(features: Features, shares: Shares, targets: Tensor) -> Tensor:
    """A group number for each image, from 0."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    scale = column_scales(features, shares)
    # Copies lie close along any one direction, so a window over that order finds them in linear
    # time.
    along = torch.stack([features.parts[part][:, ::2].float().sum(1) for part in shares]).sum(0)
    order = along.argsort(stable=True)
    order = order[targets[order].argsort(stable=True)]
    links = []
    for members in order.split(targets.bincount().tolist()):
        for first in range(0, max(len(members) - _WINDOW // 2, 1), _WINDOW // 2):
            window = members[first : first + _WINDOW]
            near = features[window]
            links.append(window[_linked(near.matrix(shares) * scale, near.embedding).nonzero()])
    pairs = torch.cat(links).numpy()
    graph = coo_array((np.ones(len(pairs)), pairs.T), shape=(len(targets),) * 2)
    return torch.from_numpy(connected_components(graph, directed=False)[1]).long()


def pictures_per_class(targets: Tensor, groups: Tensor) -> Tensor:
    """How many distinct pictures each class has."""
    return torch.stack([targets, groups]).unique(dim=1)[0].bincount()


def _linked(x: Tensor, embeddings: Tensor) -> Tensor:
    """Which pairs of classmates are copies, by their squared distance in the head's space.

    A few copies stand out against the classmates next nearest. The frames of a long burst are each
    other's nearest, so they must stand out against the whole class, and look all but the same.
    """
    x = x - x.mean(0)
    gaps = torch.cdist(x, x).square()
    around = gaps.kthvalue(min(_NEIGHBOUR, (len(x) + 1) // 2, len(x) - 1) + 1, dim=1).values
    copies = gaps < _SHARE_OF_ITS_GAP * (around[:, None] * around).sqrt()
    alike = embeddings.float() @ embeddings.float().T > _LEAST_COSINE
    return copies | (alike & (gaps <= _SHARE_OF_USUAL_GAP * gaps.median() + 1e-5))
