"""Formats 2 and 3: the tensors that a header calls for, and their checksums.

A fault is a ValueError.
"""

import json
from collections.abc import Iterable
from pathlib import PurePosixPath, PureWindowsPath
from typing import Any

import numpy as np
import xxhash

from diki.data.origins import Origin

Header = dict[str, Any]
Arrays = dict[str, np.ndarray]
Shape = tuple[int | str, ...]  # a name stands for a length that is the same wherever it occurs

EXAMPLES = "examples."
RECORD = ("confidences", "right", "weights", "judged")
_PARTS = ("embedding", "adapted", "mean", "deviation")
_BRANCHES = ("softmax", "sigmoid")
_HEAD_OF_GATE = {"neighbours": ("ridge", "tags", "one-class"), "gaussian": ("text",)}


def read(header: Header, opened: Any, *, examples: bool) -> tuple[Header, Arrays]:
    shapes = {name: opened.get_slice(name).get_shape() for name in opened.keys()}  # noqa: SIM118
    check_shapes(header, shapes)
    wanted = [name for name in shapes if examples or not name.startswith(EXAMPLES)]
    arrays = {name: opened.get_tensor(name) for name in wanted}
    for section, found in checksums(header, arrays).items():
        if header["checksums"][section] != found:
            raise ValueError(f"the checksum of its {section} does not match")
    return header, arrays


def origin_of(path: str, labels: Iterable[str]) -> Origin:
    """Format 2 kept an example's whole path, as the machine that learned it wrote paths."""
    file = PurePosixPath(path) if path.startswith("/") else PureWindowsPath(path)
    return Origin.outside_a_set(file, labels) if file.anchor else Origin(file.as_posix())


def checksums(header: Header, arrays: Arrays) -> dict[str, str]:
    """One for the header with all that answering reads, and one for the examples."""
    signed = {key: value for key, value in header.items() if key != "checksums"}
    digests = {"model": xxhash.xxh3_128(json.dumps(signed).encode())}
    for name, array in sorted(arrays.items()):
        section = "examples" if name.startswith(EXAMPLES) else "model"
        digest = digests.setdefault(section, xxhash.xxh3_128())
        digest.update(f"{name} {array.dtype} {list(array.shape)}".encode())
        digest.update(array.reshape(-1).view(np.uint8).data)
    return {section: digest.hexdigest() for section, digest in digests.items()}


def check_shapes(header: Header, shapes: dict[str, Any]) -> None:
    lengths: dict[int | str, int] = {}
    for name, expected in _expected_shapes(header, shapes).items():
        found = list(shapes[name])
        for each, length in zip(expected, found, strict=False):
            if isinstance(each, str):
                lengths.setdefault(each, length)
        if found != (wanted := [lengths.get(each, each) for each in expected]):
            raise ValueError(f"{name} has the shape {found}, not {wanted}")


def _expected_shapes(header: Header, shapes: dict[str, Any]) -> dict[str, Shape]:
    _check_kind("gate", header["gate"], tuple(_HEAD_OF_GATE))
    _check_kind("head", header["head"], _HEAD_OF_GATE[header["gate"]["kind"]])
    classes = len(header["classes"])
    if len(header["descriptions"]) != classes:
        raise ValueError("its classes and their descriptions differ in number")
    expected: dict[str, Shape] = {"texts": (classes, "features"), "digests": ("digests",)}
    for name, width in (("branch", "width"), ("text_branch", "text width")):
        if branch := header.get(name):
            _check_kind(name, branch, _BRANCHES)
            shape = (len(branch["blocks"]), f"{name} length", width)
            expected |= {f"{name}.keys": shape, f"{name}.values": shape}
    if "novelty" in header:
        inputs = shapes["novelty.mean"][0]
        expected |= {"novelty.scale": (inputs,), "novelty.basis": ("directions", inputs + 1)}
        if header["gate"]["kind"] == "neighbours":
            expected |= {f"record.{name}": ("answers",) for name in RECORD}
            expected["record.judged"] = (classes,)
    if header["gate"]["kind"] == "gaussian":
        if header["format"] > 2:
            expected |= {f"sketched.{name}": ("sketched",) for name in ("sides", "targets")}
            expected["sketched.sketches"] = ("sketched", "sketch")
        return expected | {
            "gate.mean": ("features",),
            "gate.whitening": ("features", "features"),
            "head.texts": (len(header["head"]["text_weights"]), classes, "features"),
        }

    widths = {}
    for name, part in header["parts"].items():
        _check_kind(f"part {name}", part, _PARTS)
        widths[name] = "features" if part["kind"] in ("embedding", "adapted") else "width"
    expected |= {f"gate.anchors.{p}": ("anchors", widths[p]) for p in header["gate"]["shares"]}
    expected |= {"gate.targets": ("anchors",), "head.boost": (classes,)}
    anchors = {widths[p]: shapes[f"gate.anchors.{p}"][-1] for p in header["gate"]["shares"]}
    for name, member in header["head"]["members"].items():
        inputs = sum(anchors[widths[part]] for part in member["shares"])
        expected |= {
            f"head.{name}.texts": (classes, "features"),
            f"head.{name}.mean": (inputs,),
            f"head.{name}.scale": (inputs,),
            f"head.{name}.weights": (inputs, classes),
            f"head.{name}.bias": (classes,),
        }
    if has_tags := header["head"]["kind"] == "tags":
        expected["head.thresholds"] = (classes,)
    if kept := header["examples"]:
        expected |= {f"{EXAMPLES}features.{part}": (kept, widths[part]) for part in widths}
        expected |= {f"{EXAMPLES}{name}": (kept,) for name in ("digests", "groups")}
        expected[f"{EXAMPLES}targets"] = (kept, classes) if has_tags else (kept,)
        if f"{EXAMPLES}given_groups" in shapes:
            expected[f"{EXAMPLES}given_groups"] = (kept,)
        if f"{EXAMPLES}sizes" in shapes:
            expected[f"{EXAMPLES}sizes"] = (kept, 2)
        if header["format"] > 2:
            expected[f"{EXAMPLES}sketches"] = (kept, "sketch")
            expected[f"{EXAMPLES}unsaid"] = (kept, classes if has_tags else 0)
        expected[f"{EXAMPLES}names"] = ("characters",)
        if header["branch"]:
            expected[f"{EXAMPLES}trained"] = ("trained",)
    return expected


def _check_kind(name: str, section: Header, known: tuple[str, ...]) -> None:
    if section["kind"] not in known:
        raise ValueError(f"its {name} is of the unknown kind {section['kind']!r}")
