"""A task as the bytes of one safetensors file. docs/bank-format.md lists every key and tensor."""

import json
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from diki.backbone.branch import Branch
from diki.backbone.model import Backbone
from diki.encode.features import Shares
from diki.paper.task import PaperTask
from diki.store.contents import FORMAT, HEADER_KEY
from diki.store.folder import BackboneRecord, TaskContent
from diki.store.format2 import EXAMPLES, RECORD, Arrays, Header, checksums
from diki.store.sources import sources_bytes
from diki.task.base import Task
from diki.task.examples import Examples
from diki.task.head import TagHead
from diki.task.ridge_task import OneClassTask, RidgeTask

Tensors = dict[str, Tensor]
# Four bytes a character put the names before the fp16 tensors. A file thus ends in what every
# prediction checks, and the end is where a broken copy fails.
NAME_ENCODING = ("utf-32-le", "surrogatepass")


_DTYPES = {"int64": "I64", "float32": "F32", "int32": "I32", "float16": "F16"}  # in a file's order


def task_content(task: Task, examples: Examples | None, backbone: Backbone) -> TaskContent:
    """The file holds no path of this machine: a local backbone goes by its folder's name."""
    record = asdict(BackboneRecord.of(backbone.checkpoint))
    if record["revision"] is None:
        record["id"] = Path(record["id"]).name
    header: Header = {
        "format": FORMAT,
        "backbone": record,
        "preprocessing": asdict(task.preprocessing),
        "method": task.method,
        "classes": task.classes.names,
        "descriptions": task.classes.descriptions,
        "template": task.classes.template,
        "prompts": task.classes.prompts,
        "images": task.images,
        "examples": 0,
    }
    tensors = {"texts": task.classes.texts, "digests": task.digests}
    _put_branch("branch", task.branch, header, tensors)
    match task:
        case PaperTask():
            _put_paper_task(task, header, tensors)
        case RidgeTask():
            _put_ridge_task(task, header, tensors)
    _put_common(task, header, tensors)
    if examples is not None:
        _put_examples(examples, header, tensors)
    arrays = {name: tensor.contiguous().numpy() for name, tensor in tensors.items()}
    header["checksums"] = checksums(header, arrays)
    sources = None if examples is None else sources_bytes(examples.origins)
    return TaskContent(_pieces(header, arrays), header["checksums"].get("examples", "0"), sources)


def _pieces(header: Header, arrays: Arrays) -> list[bytes | memoryview]:
    """The safetensors file, as views of the arrays.

    The library would either copy gigabytes of examples twice, or write a temporary file of its
    own, which a kill leaves behind.
    """
    names = sorted(arrays, key=lambda name: ([*_DTYPES].index(arrays[name].dtype.name), name))
    table: Header = {"__metadata__": {HEADER_KEY: json.dumps(header)}}
    end = 0
    for name in names:
        array = arrays[name]
        start, end = end, end + array.nbytes
        kind = _DTYPES[array.dtype.name]
        table[name] = {"dtype": kind, "shape": array.shape, "data_offsets": [start, end]}
    text = json.dumps(table, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    views = (arrays[name].reshape(-1).view(np.uint8).data for name in names)
    return [len(text).to_bytes(8, "little"), text, *views]


def _put_common(task: Task, header: Header, tensors: Tensors) -> None:
    novelty = task.novelty
    header["head"]["trust"] = task.trust
    header["parts"] = {part.name: part._asdict() for part in sorted(task.parts)}
    header["novelty"] = {
        "shares": _by_name(novelty.shares),
        "usual": novelty.usual,
        "far": novelty.far,
    }
    tensors |= {f"novelty.{name}": getattr(novelty, name) for name in ("mean", "scale", "basis")}
    header["shapes"] = task.shapes and asdict(task.shapes)
    if task.track_record:
        tensors |= {f"record.{name}": getattr(task.track_record, name).float() for name in RECORD}


def _put_branch(name: str, branch: Branch | None, header: Header, tensors: Tensors) -> None:
    header[name] = None
    if branch is not None:
        header[name] = {"kind": "sigmoid" if branch.sigmoid else "softmax", "blocks": branch.blocks}
        tensors.update({f"{name}.keys": branch.keys, f"{name}.values": branch.values})


def _put_paper_task(task: PaperTask, header: Header, tensors: Tensors) -> None:
    gate = task.gate
    _put_branch("text_branch", task.text_branch, header, tensors)
    header["gate"] = {
        "kind": "gaussian",
        "scale": gate.scale,
        "offset": gate.offset,
        "open": gate.open,
        "shut": gate.shut,
    }
    header["head"] = {
        "kind": "text",
        "inverse_temperature": task.inverse_temperature,
        "text_weights": task.text_weights,
    }
    tensors |= {"gate.mean": gate.mean, "gate.whitening": gate.whitening, "head.texts": task.texts}
    tensors |= {f"sketched.{name}": values for name, values in task.sketched._asdict().items()}


def _put_ridge_task(task: RidgeTask, header: Header, tensors: Tensors) -> None:
    gate, head = task.gate, task.head
    header["rules"] = asdict(task.rules)
    header["gate"] = {
        "kind": "neighbours",
        "shares": _by_name(gate.shares),
        "centring": gate.centring,
        "neighbours": gate.neighbours,
        "threshold": gate.threshold,
    }
    header["head"] = {
        "kind": "ridge",
        "inverse_temperature": head.inverse_temperature,
        "doubt": head.doubt,
        "least_certainty": head.least_certainty,
        "members": {},
    }
    tensors |= {"gate.targets": gate.targets, "head.boost": head.boost}
    if isinstance(head, TagHead):
        header["head"]["kind"], tensors["head.thresholds"] = "tags", head.thresholds
    elif isinstance(task, OneClassTask):
        header["head"] |= {"kind": "one-class", "steepness": task.steepness}
    for part, values in gate.anchors.parts.items():
        tensors[f"gate.anchors.{part.name}"] = values.half()
    for name, member in head.members.items():
        header["head"]["members"][name] = {
            "weight": member.weight,
            "name_weight": member.name_weight,
            "shares": _by_name(member.ridge.shares),
        }
        tensors[f"head.{name}.texts"] = member.texts.half()
        tensors[f"head.{name}.mean"] = member.ridge.mean
        tensors[f"head.{name}.scale"] = member.ridge.scale
        tensors[f"head.{name}.weights"] = member.ridge.weights.half()
        tensors[f"head.{name}.bias"] = member.ridge.bias


def _put_examples(examples: Examples, header: Header, tensors: Tensors) -> None:
    header |= {"examples": len(examples), "seed": examples.seed}
    header["parts"] = {part.name: part._asdict() for part in sorted(examples.features.parts)}
    listed = [[origin.name for origin in its] for its in examples.origins]
    names = json.dumps(listed, ensure_ascii=False).encode(*NAME_ENCODING)
    stored = {
        "targets": examples.targets.int() if examples.classes.multi_label else examples.targets,
        "unsaid": examples.unsaid.int(),
        "digests": examples.digests,
        "sketches": examples.sketches,
        "groups": examples.groups,
        "given_groups": examples.given_groups,
        "sizes": examples.sizes,
        "names": torch.from_numpy(np.frombuffer(names, "<i4").copy()),
    }
    stored |= {f"features.{part.name}": x for part, x in examples.features.parts.items()}
    if examples.tuning:
        stored["trained"] = examples.tuning.digests
    tensors |= {EXAMPLES + name: tensor for name, tensor in stored.items()}


def _by_name(shares: Shares) -> dict[str, float]:
    return {part.name: share for part, share in shares.items()}
