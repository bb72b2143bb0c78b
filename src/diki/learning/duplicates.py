"""Groups of near-duplicates (bursts, video frames, saved-again copies) within each class.

A group is held out whole and ignored by its members' calibration. Otherwise an image would be
judged against its own copy, and both the accuracy and the gate's threshold would read too high.
"""

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from diki.learning.encoding import Features

THUMBNAIL = 56
_SHIFT = 4  # thumbnails are compared at every offset up to this, then pooled by as much
_THUMBNAIL_GAP = 0.03  # 1 − correlation; a copy moved by a pixel is nearly always below it
_SHARE_OF_USUAL_GAP = 0.2
_LEAST_COSINE = 0.98  # or each look of a class with several would pass for one image
_WINDOW = 512


def thumbnail(pixels: np.ndarray) -> Tensor:
    grey = Image.fromarray(pixels).convert("L")
    return torch.from_numpy(np.array(grey.resize((THUMBNAIL,) * 2, Image.Resampling.BOX)))


def find_groups(features: Features, thumbnails: Tensor, targets: Tensor, rows: Tensor) -> Tensor:
    """A group number for every image. Only `rows` are compared; the others stay alone.

    Two images are linked when their features are far closer than is usual in their class, or
    when their thumbnails nearly coincide. Small images need the second test, since a shift of
    one pixel moves their features as far as another image would.
    """
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    thumbnail_limit = _thumbnail_limit(thumbnails, targets, rows)
    links = []
    for target in targets[rows].unique():
        members = rows[targets[rows] == target]
        # Copies lie close along any one direction, so a window over that order finds them in
        # linear time.
        members = members[features.texture[members][:, ::2].sum(1).argsort(stable=True)]
        for first in range(0, max(len(members) - _WINDOW // 2, 1), _WINDOW // 2):
            window = members[first : first + _WINDOW]
            linked = _thumbnail_gaps(thumbnails[window]) < thumbnail_limit
            links.append(window[(linked | _close(features[window])).nonzero()])
    pairs = torch.cat(links).numpy()
    graph = coo_array((np.ones(len(pairs)), pairs.T), shape=(len(targets),) * 2)
    return torch.from_numpy(connected_components(graph, directed=False)[1]).long()


def groups_per_class(targets: Tensor, groups: Tensor) -> Tensor:
    """How many distinct pictures each class has."""
    return torch.stack([targets, groups]).unique(dim=1)[0].bincount()


def _close(features: Features) -> Tensor:
    both = torch.cat([features.embedding, features.texture], dim=1).double()
    gaps = torch.cdist(both, both).square()
    alike = features.embedding @ features.embedding.T > _LEAST_COSINE
    return alike & (gaps <= _SHARE_OF_USUAL_GAP * gaps.median() + 1e-9)


def _thumbnail_limit(thumbnails: Tensor, targets: Tensor, rows: Tensor) -> float:
    """Under a fixed camera all classes look alike in a thumbnail, so the limit tightens."""
    sample = rows[:: len(rows) // _WINDOW + 1]
    across = _thumbnail_gaps(thumbnails[sample])[targets[sample, None] != targets[sample]]
    return min(_THUMBNAIL_GAP, _SHARE_OF_USUAL_GAP * float(across.median())) if len(across) else 0


def _thumbnail_gaps(thumbnails: Tensor) -> Tensor:
    """1 − the best correlation over small shifts, for each pair."""
    side = THUMBNAIL - _SHIFT

    def shifted(top: int, left: int) -> Tensor:
        part = thumbnails[:, None, top : top + side, left : left + side].float()
        pooled = F.avg_pool2d(part, _SHIFT).flatten(1)
        return F.normalize(pooled - pooled.mean(1, keepdim=True), eps=1e-2)

    centred = shifted(_SHIFT // 2, _SHIFT // 2)
    offsets = range(_SHIFT + 1)
    correlations = [centred @ shifted(top, left).T for top in offsets for left in offsets]
    return 1 - torch.stack(correlations).amax(0)
