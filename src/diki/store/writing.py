"""A task as the bytes of one safetensors file. docs/bank-format.md lists every key and tensor."""

import json
from dataclasses import asdict

import numpy as np
import torch
from safetensors.numpy import save
from torch import Tensor

from diki.backbone.branch import Branch
from diki.backbone.model import Backbone
from diki.encode.features import Shares
from diki.paper.task import PaperTask
from diki.store.contents import FORMAT, HEADER_KEY
from diki.store.folder import BackboneRecord
from diki.store.format2 import EXAMPLES, RECORD, Header, checksums
from diki.task.base import Task
from diki.task.examples import Examples
from diki.task.head import TagHead
from diki.task.ridge_task import OneClassTask, RidgeTask

Tensors = dict[str, Tensor]
# Four bytes a character put the names before the fp16 tensors. A file thus ends in what every
# prediction checks, and the end is where a broken copy fails.
NAME_ENCODING = ("utf-32-le", "surrogatepass")


def task_bytes(task: Task, examples: Examples | None, backbone: Backbone) -> bytes:
    header: Header = {
        "format": FORMAT,
        "backbone": asdict(BackboneRecord.of(backbone.checkpoint)),
        "preprocessing": asdict(backbone.preprocessing),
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
    return save(arrays, {HEADER_KEY: json.dumps(header)})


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
    names = json.dumps(examples.names, ensure_ascii=False).encode(*NAME_ENCODING)
    stored = {
        "targets": examples.targets.int() if examples.classes.multi_label else examples.targets,
        "digests": examples.digests,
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
