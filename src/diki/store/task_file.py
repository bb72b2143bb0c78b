"""A task as one safetensors file, and back. docs/bank-format.md lists every key and tensor."""

import json
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor

from diki.data.labels import prompt
from diki.data.preprocessing import Preprocessing
from diki.errors import DamagedBankError
from diki.learning.branch import Branch
from diki.learning.encoding import Features
from diki.learning.gate import NeighbourGate
from diki.learning.gaussian import Gaussian
from diki.learning.head import Head, Member
from diki.learning.ridge import Ridge
from diki.learning.task import Lesson, PaperTask, PlusTask, Task
from diki.store.folder import BackboneRecord, check_backbone
from diki.store.header import FORMAT, HEADER_KEY, opened

Header = dict[str, Any]
Read = Callable[[str], Tensor]


def task_bytes(task: Task, backbone: BackboneRecord, preprocessing: Preprocessing) -> bytes:
    lesson = task.lesson
    header: Header = {
        "format": FORMAT,
        "backbone": asdict(backbone),
        "preprocessing": asdict(preprocessing),
        "method": task.method,
        "classes": lesson.classes,
        "descriptions": lesson.descriptions,
        "template": lesson.template,
        "prompts": [prompt(lesson.template, name) for name in lesson.descriptions],
        "images": lesson.images,
    }
    tensors = {"texts": lesson.texts, "digests": lesson.digests}
    _put_branch("branch", task.branch, header, tensors)
    if isinstance(task, PaperTask):
        _put_paper(task, header, tensors)
    else:
        _put_plus(task, header, tensors)
    tensors = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
    return save(tensors, {HEADER_KEY: json.dumps(header)})


def read_task(file: Path, backbone: BackboneRecord, preprocessing: Preprocessing) -> Task:
    with opened(file) as (header, tensors):
        check_backbone(file, BackboneRecord(**header["backbone"]), backbone)
        if header["preprocessing"] != json.loads(json.dumps(asdict(preprocessing))):
            raise DamagedBankError(
                f"{file} was learned with other image preprocessing than {backbone.id} has now. "
                "Restore the backbone's processor settings, or learn the task again."
            )

        def read(name: str) -> Tensor:
            tensor = torch.from_numpy(tensors.get_tensor(name))
            return tensor.float() if tensor.is_floating_point() else tensor

        lesson = Lesson(
            classes=tuple(header["classes"]),
            descriptions=tuple(header["descriptions"]),
            template=header["template"],
            texts=read("texts"),
            images=header["images"],
            digests=read("digests"),
        )
        get = {"gaussian": _get_paper, "neighbours": _get_plus}[header["gate"]["kind"]]
        return get(lesson, header, read)


def _put_branch(
    name: str, branch: Branch | None, header: Header, tensors: dict[str, Tensor]
) -> None:
    header[name] = None
    if branch is not None:
        header[name] = {"kind": "sigmoid" if branch.sigmoid else "softmax", "blocks": branch.blocks}
        tensors.update({f"{name}.keys": branch.keys, f"{name}.values": branch.values})


def _get_branch(name: str, header: Header, read: Read) -> Branch:
    sigmoid = {"softmax": False, "sigmoid": True}[header[name]["kind"]]
    keys, values = read(f"{name}.keys"), read(f"{name}.values")
    return Branch(tuple(header[name]["blocks"]), keys, values, sigmoid)


def _put_paper(task: PaperTask, header: Header, tensors: dict[str, Tensor]) -> None:
    _put_branch("text_branch", task.text_branch, header, tensors)
    header.update(gate={"kind": "gaussian"}, head={"kind": "text"})
    tensors["gate.mean"], tensors["gate.whitening"] = task.gate.mean, task.gate.whitening
    tensors["head.texts"] = task.gated_texts


def _get_paper(lesson: Lesson, header: Header, read: Read) -> Task:
    gate = Gaussian(read("gate.mean"), read("gate.whitening"))
    image, text = (_get_branch(name, header, read) for name in ("branch", "text_branch"))
    return PaperTask(lesson, gate, image, text, read("head.texts"))


def _put_plus(task: PlusTask, header: Header, tensors: dict[str, Tensor]) -> None:
    gate, head = task.gate, task.head
    header["gate"] = {
        "kind": "neighbours",
        "neighbours": gate.neighbours,
        "threshold": gate.threshold,
    }
    tensors["gate.embeddings"] = gate.anchors.embedding.half()
    tensors["gate.textures"] = gate.anchors.texture.half()
    tensors["gate.targets"] = gate.anchor_targets
    header["head"] = {"kind": "ridge", "sharpness": head.sharpness, "members": {}}
    tensors["head.boost"] = head.boost
    for name, member in (("frozen", head.frozen), ("adapted", head.adapted)):
        if member is not None:
            header["head"]["members"][name] = member.weight
            tensors[f"head.{name}.texts"] = member.texts.half()
            tensors[f"head.{name}.mean"] = member.ridge.mean
            tensors[f"head.{name}.scale"] = member.ridge.scale
            tensors[f"head.{name}.weights"] = member.ridge.weights.half()
            tensors[f"head.{name}.bias"] = member.ridge.bias


def _get_plus(lesson: Lesson, header: Header, read: Read) -> Task:
    def member(name: str) -> Member:
        ridge = Ridge(
            *(read(f"head.{name}.{part}") for part in ("mean", "scale", "weights", "bias"))
        )
        return Member(read(f"head.{name}.texts"), header["head"]["members"][name], ridge)

    gate = NeighbourGate(
        anchors=Features(read("gate.embeddings"), read("gate.textures")),
        anchor_targets=read("gate.targets"),
        texts=lesson.texts,
        neighbours=header["gate"]["neighbours"],
        threshold=header["gate"]["threshold"],
    )
    branch = _get_branch("branch", header, read) if header["branch"] else None
    adapted = member("adapted") if branch else None
    head = Head(member("frozen"), adapted, read("head.boost"), header["head"]["sharpness"])
    return PlusTask(header["method"], lesson, gate, head, branch)
