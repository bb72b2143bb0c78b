"""What released versions stored, turned into what is stored today.

A task of format 1 becomes one of format 2, and that one of format 3: first its header and arrays,
in `to_current_layout`, and then whatever it lacks, in `completed`. A fault is a ValueError.

No other module asks which format a file had. What an old one did not keep shows in today's terms:
as `Examples` that are `missing`, or lack a digest or a part, and as a `verbatim` preprocessing.

The model is imported only where it is needed, so that listing a bank takes no torch.
"""

import json
from collections.abc import Iterable
from dataclasses import asdict, replace
from pathlib import PurePosixPath, PureWindowsPath
from typing import TYPE_CHECKING, Any

import numpy as np
import xxhash

from diki.data.origins import Origin

if TYPE_CHECKING:
    from sqlite3 import Connection

    from diki.backbone.model import Backbone
    from diki.data.images import Preprocessing
    from diki.model.examples import Examples
    from diki.model.novelty import Novelty
    from diki.model.task import Task

Header = dict[str, Any]
Arrays = dict[str, np.ndarray]

# Format 1 does not record these. They are part of what its files mean, so they never change.
_CONSTANTS: dict[str, Any] = {
    "shares": {"embedding": 2 / 3, "texture": 1 / 3},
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
_KEYS_OF_FORMAT_3 = {
    "contested": "tie_margin",
    "reach": "zero_shot_margin",
    "runner_up": "most_other_odds",
    "doubt": "fade_margin",
    "least_certainty": "least_fade",
    "trust": "lead_if_unknown",
    "open": "familiar_weight",
    "shut": "least_weight",
}
_PREPROCESSING = {"levels": None, "verbatim": True, "height": None}
_TARGETS = "examples.targets"
_RIDGE = ("mean", "scale", "weights", "bias")
_ZEROED_VALUES = 128
_FAR_OVER_USUAL = 1.7  # of the left-out variance, on real tasks


def checked_without_checksums(header: Header, arrays: Arrays) -> bool:
    """Look for what a broken copy leaves behind, if the file is of format 1 and so has none."""
    if header["format"] != 1:
        return False
    _check_shapes(header, arrays)
    for name, array in arrays.items():
        values = array.astype(np.float32)
        has_unit_rows = name in ("texts", "head.texts", "gate.embeddings", "gate.textures")
        if (
            array.dtype.name not in ("float16", "float32", "int64")
            or not np.isfinite(values).all()
            or (has_unit_rows and not np.allclose(np.linalg.norm(values, axis=-1), 1, atol=0.01))
            or (name == "gate.targets" and not np.isin(array, range(len(header["classes"]))).all())
            or (name.endswith(".weights") and _ends_in_zeros(values))
        ):
            raise ValueError(f"{name} holds values that cannot have been learned")
    return True


def answers_need(header: Header, name: str) -> bool:
    """Say whether a prediction must read that array of the examples."""
    return header["format"] == 2 and name == _TARGETS


def preprocessing_of(header: Header) -> Header:
    saved: Header = header["preprocessing"]
    return saved if header["format"] > 2 else saved | _PREPROCESSING


def to_current_layout(header: Header, arrays: Arrays, backbone: "Backbone") -> Header:
    """Give the header as format 3 has it, with its old `format`. The arrays change in place."""
    if header["format"] == 1:
        header = header | _from_format_1(header, arrays, backbone)
    if header["format"] <= 2:
        header = header | _from_format_2(header, arrays)
    return header


def completed(header: Header, task: "Task", examples: "Examples") -> tuple["Task", "Examples"]:
    """Work out what a task of an old format did not store."""
    if header["format"] > 2:
        return task, examples
    if examples:  # their names are whole paths
        origins = []
        for paths, labels in zip(examples.origins, examples.labels, strict=True):
            names = [examples.classes.names[label] for label in labels]
            origins.append(tuple(_origin(path.name, names) for path in paths))
        examples = replace(examples, origins=tuple(origins))
    elif task.ridge_member and not header["examples"] and not task.classes.multi_label:
        examples = _anchors_as_examples(task)
    if not task.novelty.shares and task.ridge_member:
        task = _with_trust_from_anchors(task)
    elif not task.novelty.shares:
        task = replace(task, novelty=_novelty_of_gaussian(task.gate, task.images))
    return task, examples


def catalogue_rows(db: "Connection", model: "Preprocessing") -> dict[str, list[tuple[Any, ...]]]:
    """Take the rows out of a catalogue 1, as today's has them, and give its tables a checksum.

    It had whole paths for names, and took the backbone's own preprocessing, `model`, for granted.
    Features that are not of unit length are damaged, and are left to be computed again.
    """
    tables = {}
    for table in "pictures thumbnails features pending confirmed classes steps flags".split():  # noqa: SIM905
        tables[table] = db.execute(f"SELECT * FROM {table} ORDER BY rowid").fetchall()
        db.execute(f"DELETE FROM {table}")
        db.execute(f"ALTER TABLE {table} ADD COLUMN checksum INTEGER")
    for at, (identity, file, size, facts, error) in enumerate(tables["pictures"]):
        paths, sides, group = json.loads(facts)
        facts = json.dumps([[_origin(path, ()) for path in paths], sides, group, "", False])
        tables["pictures"][at] = identity, file, size, facts, error

    def is_whole(row: tuple[Any, ...]) -> bool:
        ends = np.cumsum([width for *_, width in json.loads(row[1])])
        parts = np.split(np.frombuffer(row[3], "<f2").astype(np.float32), ends[:-1])
        return all(abs(np.linalg.norm(values) - 1) < 1e-3 for values in parts)

    tables["features"] = list(filter(is_whole, tables["features"]))
    if tables["pictures"]:
        tables["settings"] = [("preprocessing", json.dumps(asdict(replace(model, verbatim=True))))]
    return tables


def _from_format_1(header: Header, arrays: Arrays, backbone: "Backbone") -> Header:
    """Give the keys in which format 2 differs."""
    gate, head = header["gate"], header["head"]
    if gate["kind"] == "gaussian":
        head = head | _CONSTANTS["text"] | {"inverse_temperature": backbone.scale}
        return {"examples": 0, "gate": gate | _CONSTANTS["gaussian"], "head": head}
    _move(arrays, "gate.embeddings", "gate.anchors.embedding")
    _move(arrays, "gate.textures", "gate.anchors.texture")
    shares = {"frozen": _CONSTANTS["shares"], "adapted": {"adapted": 1.0}}
    members = {
        name: {"weight": 1 / len(head["members"]), "name_weight": weight, "shares": shares[name]}
        for name, weight in head["members"].items()
    }
    head = {"kind": "ridge", "inverse_temperature": head["sharpness"], "members": members}
    return {
        "examples": 0,
        "parts": {"texture": {"kind": "mean", "block": max(2 * backbone.depth // 3, 1)}},
        "gate": gate | _CONSTANTS["neighbours"] | {"shares": shares["frozen"]},
        "head": head | _CONSTANTS["ridge"],
        "rules": _CONSTANTS["rules"],
    }


def _from_format_2(header: Header, arrays: Arrays) -> Header:
    """Give the keys in which format 3 differs."""
    parts = {  # a part of the tokens is now named by its kind and its block
        name: f"{part['kind']}-{part['block']}"
        for name, part in header.get("parts", {}).items()
        if part["block"]
    }
    for name, part in parts.items():
        for stem in ("gate.anchors", "examples.features"):
            _move(arrays, f"{stem}.{name}", f"{stem}.{part}")
    header = _with_new_keys(header, parts)
    head, kind = {"lead_if_unknown": 1.0} | header["head"], header["head"]["kind"]
    head |= _paper_head(header, arrays) if kind == "text" else _ridge_head(header, arrays)
    for name in arrays.keys() & {"record.right", "record.judged"}:
        arrays[name] = arrays[name].astype(bool)
    if "record.right" in arrays:
        arrays["record.answers"] = _possible_answers(arrays, has_tags=kind == "tags")
    if "novelty" not in header:  # one with no shares stands in until `completed` fits one
        header["novelty"] = {"shares": {}, "usual": 0.0, "far": 1.0}
        arrays |= {f"novelty.{name}": np.empty(0) for name in ("mean", "scale")}
        arrays["novelty.basis"] = np.empty((0, 1))
    paper_rules = _CONSTANTS["rules"] | {"contested": 0.0, "reach": 1.0}
    return {
        "preprocessing": preprocessing_of(header),
        "inspection": None,
        "shapes": header.get("shapes"),
        "gate": {"scale": None} | header["gate"],
        "head": head | {"kind": "classes" if kind in ("ridge", "text") else kind},
        "novelty": header["novelty"] | {"less_best_score": kind not in ("tags", "text")},
        "record": {} if "record.right" in arrays else None,
        "rules": _with_new_keys(paper_rules, {}) if kind == "text" else header["rules"],
        "examples": _examples_of_format_2(header, arrays) if header["examples"] else None,
    }


def _possible_answers(arrays: Arrays, *, has_tags: bool) -> np.ndarray:
    """Mark the labels that each left-out answer may have given, since format 2 did not keep them.

    A wrong answer counts against every label that it could have been. If the record is not of all
    the examples, each answer counts for every label.
    """
    right, judged, targets = (arrays[it] for it in ("record.right", "record.judged", _TARGETS))
    own = targets.astype(bool) if has_tags else np.eye(len(judged), dtype=bool)[targets]
    own = own if has_tags else own[judged[targets]]
    if len(own) != len(right):
        return np.ones((len(right), len(judged)), bool)
    return np.where(right[:, None], own, has_tags | ~own)


def _with_new_keys(saved: Any, parts: dict[str, str]) -> Any:
    """Rename the keys and the parts, at any depth."""
    if not isinstance(saved, dict):
        return saved
    keys = _KEYS_OF_FORMAT_3 | parts
    return {keys.get(key, key): _with_new_keys(value, parts) for key, value in saved.items()}


def _paper_head(header: Header, arrays: Arrays) -> Header:
    _move(arrays, "head.texts", "head.members.0.texts")
    arrays["head.class_boost"] = np.ones(len(header["classes"]), np.float32)
    member = {
        "kind": "paper",
        "image_branch": _branch(header, arrays, "branch", "head.members.0.image_branch"),
        "text_branch": _branch(header, arrays, "text_branch", "head.members.0.text_branch"),
        "text_weights": header["head"]["text_weights"],
    }
    return {"members": [member], "weights": [1.0], "fade_margin": 0.1, "least_fade": 1.0}


def _ridge_head(header: Header, arrays: Arrays) -> Header:
    def member(name: str, path: str) -> Header:
        for each in _RIDGE:
            _move(arrays, f"head.{name}.{each}", f"{path}.{each}")
        saved: Header = header["head"]["members"][name]
        return saved | {"ridge": {"shares": saved["shares"]}}

    _move(arrays, "head.boost", "head.class_boost")
    _move(arrays, "head.frozen.texts", "head.members.0.texts")
    members = [member("frozen", "head.members.0.ridge") | {"kind": "ridge"}]
    if "adapted" in header["head"]["members"]:
        path = "head.members.1.tuning"
        _move(arrays, "head.adapted.texts", f"{path}.names.texts")
        trained = arrays[f"{path}.digests"] = arrays.pop("examples.trained", np.empty(0, np.int64))
        arrays[f"{path}.seen"] = np.ones((len(trained), 1), bool)
        tuned = member("adapted", "head.members.1.ridges.0")
        tuning = {
            "branch": _branch(header, arrays, "branch", f"{path}.branch"),
            "effort": dict.fromkeys(("epochs", "size", "learning_rate", "images_per_step")),
            "changes": [],
            "names": {"weight": tuned["name_weight"]},
        }
        members.append(tuned | {"kind": "tuned", "tuning": tuning, "ridges": [tuned["ridge"]]})
    return {"members": members, "weights": [each["weight"] for each in members]}


def _branch(header: Header, arrays: Arrays, name: str, path: str) -> Header:
    if (kind := header[name]["kind"]) not in ("softmax", "sigmoid"):
        raise ValueError(f"its {name} is of the unknown kind {kind!r}")
    _move(arrays, name, path)
    return {"blocks": header[name]["blocks"], "sigmoid": kind == "sigmoid"}


def _examples_of_format_2(header: Header, arrays: Arrays) -> Header:
    """It kept at most 20,000, with their names in UTF-32. A prediction has not read them."""
    count, digests = header["examples"], arrays["digests"]
    if "examples.names" in arrays:
        targets = arrays[_TARGETS]
        names = arrays["examples.names"].tobytes().decode("utf-32-le", "surrogatepass")
        arrays.setdefault("examples.given_groups", np.zeros(count, np.int64))
        arrays.setdefault("examples.sizes", np.zeros((count, 2), np.int64))
        arrays |= {
            "examples.names": np.frombuffer(names.encode("utf-8", "surrogatepass"), np.uint8),
            "examples.targets": targets.astype(bool) if targets.ndim > 1 else targets,
            "examples.unchecked": np.zeros((count, sum(targets.shape[1:])), bool),
            "examples.sketches": np.zeros((count, 64), np.float16),
            "examples.picture_ids": arrays["examples.groups"],
            "examples.other_digests": digests[~np.isin(digests, arrays["examples.digests"])],
        }
    return {"seed": header["seed"], "missing": max(header["images"] - count, 0), "frames": None}


def _anchors_as_examples(task: "Task") -> "Examples":
    """Format 1 kept no examples. Each anchor gets a hash of its features, made negative."""
    import torch

    from diki.model.examples import Examples

    anchors, targets = task.gate.anchors, task.gate.targets.tolist()
    hashes = [xxhash.xxh3_64_intdigest(row.tobytes()) for row in anchors.embedding.numpy()]
    return Examples.of(
        task.classes,
        task.preprocessing,
        [(target,) for target in targets],
        features=anchors,
        digests=torch.tensor([~(each >> 1) for each in hashes]),
        other_digests=task.digests,
        missing=max(len(task.digests) - len(targets), 0),
    )


def _with_trust_from_anchors(task: "Task") -> "Task":
    """Take novelty and the track record from the frozen member, fitted again to the anchors."""
    from diki.model.gate import draw_anchors
    from diki.model.groups import find_groups
    from diki.model.head import leave_out
    from diki.model.novelty import fit_novelty
    from diki.model.ridge import solve_for
    from diki.model.trust import TrackRecord

    member = task.ridge_member
    assert member
    shares = {part: it for part, it in member.ridge.shares.items() if part in task.gate.shares}
    anchors, _ = find_groups(_anchors_as_examples(task), shares)
    solve = solve_for(anchors, shares, member.guess)
    left_out = leave_out(anchors, [solve.left_out], task.head.class_boost)
    left_out = left_out.only(left_out.sampled)
    head = replace(task.head, members=(replace(member, ridge=solve.ridge),), weights=(1.0,))
    novelty = fit_novelty(anchors, head, draw_anchors(anchors, shares), left_out)
    return replace(
        task, novelty=novelty, record=TrackRecord.fit(anchors, head.left_out_answers(left_out))
    )


def _novelty_of_gaussian(gate: Any, images: int) -> "Novelty":
    """Estimate novelty for a task that kept only the covariance of its embeddings.

    An example's mean leverage h gives its left-out variance as λh / (1 − h).
    """
    import torch

    from diki.model.novelty import Novelty

    penalty = _CONSTANTS["rules"]["penalty"]
    _, singular, axes = torch.linalg.svd(gate.whitening)
    spreads = singular**-2
    scatter = (images - 1) * spreads / spreads.sum()
    explained = scatter / (scatter + penalty)
    leverage = min(float(explained.sum() + 1) / images, 1 / (1 + penalty / 2))
    usual = penalty * leverage / (1 - leverage)
    basis = torch.block_diag(explained.sqrt()[:, None] * axes, torch.ones(1, 1)).half()
    scale = spreads.sum().rsqrt().expand(len(axes))
    return Novelty(gate.shares, gate.mean, scale, basis, False, usual, _FAR_OVER_USUAL * usual)


def _origin(path: str, labels: Iterable[str]) -> Origin:
    """Split an example's whole path, which is written as on the machine that learned it."""
    file = PurePosixPath(path) if path.startswith("/") else PureWindowsPath(path)
    return Origin.outside_a_set(file, labels) if file.anchor else Origin(file.as_posix())


def _move(arrays: Arrays, old: str, new: str) -> None:
    """Rename the array `old`, or those below it."""
    for name in [name for name in arrays if f"{name}.".startswith(f"{old}.")]:
        arrays[new + name.removeprefix(old)] = arrays.pop(name)


def _check_shapes(header: Header, arrays: Arrays) -> None:
    """Check the arrays of format 1 against its header and against each other."""
    kinds = header["gate"]["kind"], header["head"]["kind"]
    if kinds not in (("neighbours", "ridge"), ("gaussian", "text")):
        raise ValueError(f"its gate and head are of the unknown kinds {kinds}")
    classes, d = len(header["classes"]), arrays["texts"].shape[-1]
    if len(header["descriptions"]) != classes:
        raise ValueError("its classes and their descriptions differ in number")
    shapes: dict[str, Any] = {"texts": (classes, d), "digests": (arrays["digests"].size,)}
    for name in filter(header.get, ("branch", "text_branch")):
        shape = (len(header[name]["blocks"]), *arrays[f"{name}.keys"].shape[-2:])
        shapes |= {f"{name}.keys": shape, f"{name}.values": shape}
    if kinds[0] == "gaussian":
        shapes |= {"gate.mean": (d,), "gate.whitening": (d, d), "head.texts": (5, classes, d)}
    else:
        anchors, width = arrays["gate.textures"].shape
        if header["gate"]["neighbours"] not in range(1, anchors + 1):
            raise ValueError(f"its gate cannot have {header['gate']['neighbours']!r} neighbours")
        shapes |= {"gate.embeddings": (anchors, d), "gate.targets": (anchors,)}
        shapes["head.boost"] = (classes,)
        for member in header["head"]["members"]:
            n = d + width * (member == "frozen")
            sizes = zip(_RIDGE, [(n,), (n,), (n, classes), (classes,)], strict=True)
            shapes |= {f"head.{member}.{name}": shape for name, shape in sizes}
            shapes[f"head.{member}.texts"] = (classes, d)
    for name, shape in shapes.items():
        if arrays[name].shape != shape:
            raise ValueError(f"{name} has the shape {[*arrays[name].shape]}, not {[*shape]}")


def _ends_in_zeros(weights: np.ndarray) -> bool:
    """Weights that are rightly zero, for want of anything to correct, are so all the way along."""
    used = np.flatnonzero(weights.any(axis=1))
    last = int(used.max(initial=-1)) + 1
    return 0 < last == len(used) and weights[last:].size >= _ZEROED_VALUES
