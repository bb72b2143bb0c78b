"""Format 1, read into the terms of format 2. A fault is a ValueError.

Its files do not record the constants below. They are part of what those files mean, so they never
change, whatever the defaults of new tasks become.
"""

from typing import TYPE_CHECKING, Any

import numpy as np

from diki.store.format2 import Arrays, Header, check_shapes

if TYPE_CHECKING:
    from diki.backbone.model import Backbone

_CONSTANTS: dict[str, Any] = {
    "shares": (2 / 3, 1 / 3),
    "neighbours": {"centring": 0.5},
    "ridge": {"doubt": 0.1, "least_certainty": 0.01},
    "gaussian": {"offset": 1.0, "open": 0.5, "shut": 1e-3},
    "text": {"text_weights": [0.0, 0.25, 0.5, 0.75, 1.0]},
    "rules": {
        "contested": 0.1,
        "penalty": 0.2,
        "damping": 0.5,
        "reach": 0.2,
        "lead_quantile": 0.95,
        "runner_up": 0.99,
    },
}
_RENAMED = {"gate.embeddings": "gate.anchors.embedding", "gate.textures": "gate.anchors.texture"}
_ZEROED_VALUES = 128


def read(header: Header, opened: Any, backbone: "Backbone | None") -> tuple[Header, Arrays]:
    arrays = {_RENAMED.get(name, name): opened.get_tensor(name) for name in opened.keys()}  # noqa: SIM118
    gate, head = header["gate"], header["head"]
    header = header | {"examples": 0}
    if gate["kind"] == "gaussian":
        header["gate"] = gate | _CONSTANTS["gaussian"]
        header["head"] = head | _CONSTANTS["text"]
        header["head"]["inverse_temperature"] = backbone.scale if backbone else 0
    elif gate["kind"] == "neighbours":
        header |= _ridge_header(gate, head, backbone.depth if backbone else 0)
    check_shapes(header, {name: array.shape for name, array in arrays.items()})
    _check_values(arrays, len(header["classes"]))
    return header, arrays


def _ridge_header(gate: Header, head: Header, depth: int) -> Header:
    frozen = dict(zip(("embedding", "texture"), _CONSTANTS["shares"], strict=True))
    shares = {"frozen": frozen, "adapted": {"adapted": 1.0}}
    members = {
        name: {"weight": 1 / len(head["members"]), "name_weight": weight, "shares": shares[name]}
        for name, weight in head["members"].items()
    }
    return {
        "parts": {
            "embedding": {"kind": "embedding", "block": 0},
            "texture": {"kind": "mean", "block": max(2 * depth // 3, 1)},
            "adapted": {"kind": "adapted", "block": 0},
        },
        "gate": gate | _CONSTANTS["neighbours"] | {"shares": frozen},
        "head": {"kind": head["kind"], "inverse_temperature": head["sharpness"], "members": members}
        | _CONSTANTS["ridge"],
        "rules": _CONSTANTS["rules"],
    }


def _check_values(arrays: Arrays, classes: int) -> None:
    """There is no checksum, so this looks for what a broken copy leaves behind."""
    for name, array in arrays.items():
        values = array.astype(np.float32)
        has_unit_rows = name in ("texts", "head.texts", *_RENAMED.values())
        if (
            not np.isfinite(values).all()
            or (has_unit_rows and not np.allclose(np.linalg.norm(values, axis=-1), 1, atol=0.01))
            or (name == "gate.targets" and not np.isin(array, range(classes)).all())
            or (name.endswith(".weights") and _ends_in_zeros(values))
        ):
            raise ValueError(f"{name} holds values that cannot have been learned")


def _ends_in_zeros(weights: np.ndarray) -> bool:
    """Weights that are rightly zero, for want of anything to correct, are so all the way along."""
    used = np.flatnonzero(weights.any(axis=1))
    last = int(used.max(initial=-1)) + 1
    return 0 < last == len(used) and weights[last:].size >= _ZEROED_VALUES
