"""CODA-Prompt's components (Smith et al., CVPR 2023), for both protocols that use them.

Component m of a block has key rows and value rows, a matching key K_m and a feature mask A_m.
Tensors are (components, blocks, ...).
"""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from diki.backbone.tower import ImageTower, Rows, RowsByBlock

_COMPONENTS = 10  # a task
_BLOCKS = 5
_ROWS = 4
PARTS = ("keys", "values", "match", "mask")


def new_components(
    tower: ImageTower, earlier: Mapping[str, Tensor], residual: bool, generator: torch.Generator
) -> dict[str, Tensor]:
    """Unit vectors, orthogonal to the earlier ones. As a residual, the values start at zero."""
    blocks, width = min(_BLOCKS, tower.shape.depth), tower.shape.width

    def draw(size: int, *parts: str) -> Tensor:
        new = torch.randn(_COMPONENTS, blocks, size, generator=generator)
        old = torch.cat([earlier[part].flatten(2) for part in parts], 2) if earlier else new[:0]
        return _orthonormal(old, new)

    if residual:
        keys = draw(_ROWS * width, "keys")
        values = torch.zeros_like(keys)
    else:
        keys, values = draw(2 * _ROWS * width, "keys", "values").chunk(2, dim=2)
    rows = {"keys": keys, "values": values}
    rows = {name: part.unflatten(2, (_ROWS, width)).clone() for name, part in rows.items()}
    return rows | {name: draw(tower.features, name) for name in ("match", "mask")}


def joined(*tasks: Mapping[str, Tensor]) -> dict[str, Tensor]:
    present = [task for task in tasks if task]
    if not present:
        return {}
    device = present[-1]["keys"].device
    return {part: torch.cat([task[part].to(device) for task in present]) for part in PARTS}


def mixed_rows(components: Mapping[str, Tensor], queries: Tensor) -> RowsByBlock:
    """Σ α_m·P_m for each image, with α_m = cos(q ⊙ A_m, K_m) and no softmax."""
    masked = queries.to(components["mask"])[:, None, None] * components["mask"]
    weights = F.cosine_similarity(masked, components["match"], dim=-1)
    keys, values = (
        torch.einsum("imb,mblw->bilw", weights, components[part]) for part in ("keys", "values")
    )
    return {block: Rows(*pair) for block, pair in enumerate(zip(keys, values, strict=True))}


def _orthonormal(old: Tensor, new: Tensor) -> Tensor:
    """Gram-Schmidt within each block. Once the space is full, rows are only normalised."""
    if len(old) + len(new) > new.shape[2]:
        return F.normalize(new, dim=2)
    basis = torch.linalg.qr(torch.cat([old, new]).permute(1, 2, 0)).Q
    return basis[:, :, len(old) :].permute(2, 0, 1).contiguous()
