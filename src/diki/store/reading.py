"""A task file as a task to answer from, or as the examples to update."""

import json
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import xxhash
from torch import Tensor

from diki.backbone.branch import Branch
from diki.backbone.model import Backbone
from diki.data.decoded_set import as_labels
from diki.data.origins import Origins
from diki.data.preprocessing import Preprocessing
from diki.data.sketches import SKETCH, Sketched
from diki.encode.features import Features, Part
from diki.errors import DamagedBankError, DikiError
from diki.fit.novelty import novelty_of_gaussian
from diki.fit.trust import trust_from_anchors
from diki.paper.gaussian import Gaussian
from diki.paper.task import PaperTask
from diki.store.contents import naming_damage, read_contents
from diki.store.folder import BackboneRecord, TaskContent, check_backbone
from diki.store.format2 import EXAMPLES, RECORD, origin_of
from diki.store.sources import records_of, with_folders
from diki.store.writing import NAME_ENCODING, task_content
from diki.task.base import Rules, Task
from diki.task.classes import Classes
from diki.task.examples import Examples, Tuning
from diki.task.gate import NeighbourGate
from diki.task.head import ClassHead, Head, Member, Ridge, TagHead
from diki.task.novelty import Novelty
from diki.task.ridge_task import OneClassTask, RidgeTask
from diki.task.shapes import Shapes
from diki.task.track_record import TrackRecord


class Whole(NamedTuple):
    """All of one file from one reading, so that it agrees whatever another process does."""

    task: Task
    examples: Examples | None  # its anchors if it kept none; None for a task of `diki`
    has_own_examples: bool
    obstacle: str | None  # why its examples cannot make it again, as an update would

    def kept(self, name: str) -> Examples:
        if self.examples is None:
            raise DikiError(
                f"{name!r} is a task of the method diki, which keeps no examples and cannot "
                "be updated or audited, nor suggest images. Learn the new images as a task of "
                "their own, or learn this one anew from all its images with --replace. Tasks of "
                "diki-plus and ridge keep their examples."
            )
        return self.examples

    def content(self, backbone: Backbone) -> TaskContent:
        """The same task in the newest format, with no new fit."""
        return task_content(self.task, self.examples if self.has_own_examples else None, backbone)


def read_task(file: Path, backbone: Backbone) -> Task:
    with naming_damage(file):
        stored = _Stored(file, backbone, examples=False)
        return stored.ridge_task() if stored.has_anchors else stored.paper_task()


def read_whole(file: Path, backbone: Backbone) -> Whole:
    with naming_damage(file):
        stored = _Stored(file, backbone, examples=True)
        if not stored.has_anchors:
            return Whole(stored.paper_task(), None, False, None)
        has_own = bool(stored.header["examples"])
        examples = stored.examples() if has_own else stored.anchors_as_examples()
        return Whole(stored.ridge_task(), examples, has_own, stored.obstacle(examples))


class _Stored:
    def __init__(self, file: Path, backbone: Backbone, *, examples: bool):
        self.header, self._arrays = read_contents(file, examples=examples, backbone=backbone)
        ours = BackboneRecord.of(backbone.checkpoint)
        check_backbone(file, BackboneRecord(**self.header["backbone"]), ours)
        self._preprocessing = Preprocessing.of(self.header["preprocessing"])
        plain = replace(self._preprocessing, levels=None, verbatim=False)
        if plain not in (backbone.preprocessing, backbone.whole_picture):
            raise DamagedBankError(
                f"{file} was learned with other image preprocessing than {ours.id} has now. "
                "Restore the backbone's processor settings, or learn the task again."
            )
        self._file = file
        self.has_anchors = self.header["gate"]["kind"] == "neighbours"
        self._parts = {name: Part(**part) for name, part in self.header.get("parts", {}).items()}
        self._classes = Classes(
            names=tuple(self.header["classes"]),
            descriptions=tuple(self.header["descriptions"]),
            template=self.header["template"],
            texts=self._tensor("texts"),
            multi_label=self.header["head"]["kind"] == "tags",
        )

    def paper_task(self) -> PaperTask:
        gate, head = self.header["gate"], self.header["head"]
        gaussian = Gaussian(
            self._tensor("gate.mean"),
            self._tensor("gate.whitening"),
            gate.get("scale") and float(gate["scale"]),
            **{key: float(gate[key]) for key in ("offset", "open", "shut")},
        )
        return PaperTask(
            *self._common(),
            branch=self._branch("branch"),
            novelty=self._novelty() or novelty_of_gaussian(gaussian, self.header["images"]),
            track_record=None,
            shapes=self._shapes(),
            trust=head.get("trust", 1.0),
            gate=gaussian,
            text_branch=self._branch("text_branch"),
            text_weights=tuple(head["text_weights"]),
            texts=self._tensor("head.texts"),
            inverse_temperature=float(head["inverse_temperature"]),
            sketched=Sketched(
                self._or_zeros("sketched.sketches", 0, SKETCH).half(),
                self._or_zeros("sketched.sides", 0),
                self._or_zeros("sketched.targets", 0),
            ),
        )

    def ridge_task(self) -> RidgeTask:
        gate, saved, head = self.header["gate"], self.header["head"], self._head()
        if novelty := self._novelty():
            confidences, right, weights, judged = (self._tensor(f"record.{x}") for x in RECORD)
            record = TrackRecord(confidences, right.bool(), weights, judged.bool())
        else:
            novelty, record = trust_from_anchors(self.anchors_as_examples(), head)
        kind: Callable[..., RidgeTask] = RidgeTask
        if saved["kind"] == "one-class":
            kind = partial(OneClassTask, steepness=saved["steepness"])
        return kind(
            *self._common(),
            branch=self._branch("branch") if self.header["branch"] else None,
            novelty=novelty,
            track_record=record,
            shapes=self._shapes(),
            trust=saved.get("trust", 1.0),
            gate=NeighbourGate(
                anchors=self._features("gate.anchors", gate["shares"]).to(torch.float32),
                targets=self._tensor("gate.targets"),
                texts=self._classes.texts,
                shares=self._shares(gate["shares"]),
                neighbours=int(gate["neighbours"]),
                threshold=float(gate["threshold"]),
                centring=gate["centring"],
            ),
            head=head,
            rules=Rules(**self.header["rules"]),
        )

    def obstacle(self, examples: Examples) -> str | None:
        """Format 1 kept only anchors, and format 2 at most 20,000 examples."""
        images = self.header["images"] if self.header["examples"] else len(self._arrays["digests"])
        lost = ["its branch"] if self.header["branch"] and not examples.tuning else []
        if images > len(examples):
            lost.append(f"{images - len(examples):,} of its {images:,} images")
        if not lost:
            return None
        return (
            f"The task {self._file.stem!r} was stored without all that a new fit needs, and would "
            f"lose {' and '.join(lost)}. `diki update` can only rename its classes. For any other "
            "change, learn it anew from its images with `diki learn --replace`."
        )

    def examples(self) -> Examples:
        tuning = None
        if self.header["branch"]:
            trained = self._tensor(f"{EXAMPLES}trained")
            tuning = Tuning(self._branch("branch"), self._tensor("head.adapted.texts"), trained)
        digests, learned = self._tensor(f"{EXAMPLES}digests"), self._tensor("digests")
        has_tags, count = self._classes.multi_label, len(digests)
        targets = self._tensor(f"{EXAMPLES}targets")
        return Examples(
            features=self._features(f"{EXAMPLES}features", self.header["parts"]),
            targets=targets.bool() if has_tags else targets,
            unsaid=self._or_zeros(f"{EXAMPLES}unsaid", count, has_tags * len(self._classes)).bool(),
            digests=digests,
            sketches=self._or_zeros(f"{EXAMPLES}sketches", count, SKETCH).half(),
            groups=self._tensor(f"{EXAMPLES}groups"),
            given_groups=self._or_zeros(f"{EXAMPLES}given_groups", count),
            sizes=self._or_zeros(f"{EXAMPLES}sizes", count, 2),
            origins=self._origins(targets),
            preprocessing=self._preprocessing,
            classes=self._classes,
            method=self.header["method"],
            seed=self.header["seed"],
            tuning=tuning,
            unkept=learned[~torch.isin(learned, digests)],
        )

    def _origins(self, targets: Tensor) -> tuple[Origins, ...]:
        names = json.loads(self._arrays[f"{EXAMPLES}names"].tobytes().decode(*NAME_ENCODING))
        if self.header["format"] > 2:
            checksum = self.header["checksums"]["examples"]
            return with_folders(
                names, records_of(self._file.parent.parent, self._file.stem, checksum)
            )
        return tuple(
            tuple(origin_of(path, (self._classes.names[at] for at in labels)) for path in paths)
            for paths, labels in zip(names, as_labels(targets), strict=True)
        )

    def anchors_as_examples(self) -> Examples:
        """Format 1 kept no examples. Each anchor gets a hash of its features, made negative."""
        features = self._features("gate.anchors", self.header["gate"]["shares"])
        hashes = [xxhash.xxh3_64_intdigest(row.tobytes()) for row in features.embedding.numpy()]
        targets = self._tensor("gate.targets")
        return Examples(
            features=features,
            targets=targets,
            unsaid=torch.zeros(len(targets), 0, dtype=torch.bool),
            sketches=torch.zeros(len(targets), SKETCH, dtype=torch.float16),
            digests=torch.tensor([~(each >> 1) for each in hashes]),
            groups=torch.arange(len(targets)),
            given_groups=torch.zeros_like(targets),
            sizes=targets.new_zeros(len(targets), 2),
            origins=((),) * len(targets),
            preprocessing=self._preprocessing,
            classes=self._classes,
            method="ridge",
            seed=0,
            tuning=None,
            unkept=self._tensor("digests"),
        )

    def _common(self) -> tuple[str, Classes, int, Tensor, Preprocessing]:
        method, images = self.header["method"], self.header["images"]
        return method, self._classes, images, self._tensor("digests"), self._preprocessing

    def _head(self) -> Head:
        saved = self.header["head"]
        fields = (
            {name: self._member(name) for name in saved["members"]},
            self._tensor("head.boost"),
            float(saved["inverse_temperature"]),
            saved["doubt"],
            saved["least_certainty"],
        )
        if self._classes.multi_label:
            return TagHead(*fields, thresholds=self._tensor("head.thresholds"))
        return ClassHead(*fields)

    def _novelty(self) -> Novelty | None:
        """Format 1 has none, and in format 2 it is optional."""
        if not (saved := self.header.get("novelty")):
            return None
        mean, scale = self._tensor("novelty.mean"), self._tensor("novelty.scale")
        basis = torch.from_numpy(self._arrays["novelty.basis"])
        return Novelty(
            self._shares(saved["shares"]), mean, scale, basis, saved["usual"], saved["far"]
        )

    def _shapes(self) -> Shapes | None:
        saved = self.header.get("shapes")
        return saved and Shapes(*(tuple(saved[key]) for key in ("typical", "aspects", "sides")))

    def _member(self, name: str) -> Member:
        saved = self.header["head"]["members"][name]
        texts, *ridge = (
            self._tensor(f"head.{name}.{each}")
            for each in ("texts", "mean", "scale", "weights", "bias")
        )
        fitted = Ridge(self._shares(saved["shares"]), *ridge)
        return Member(texts, float(saved["name_weight"]), fitted, saved["weight"])

    def _branch(self, name: str) -> Branch:
        saved = self.header[name]
        keys, values = self._tensor(f"{name}.keys"), self._tensor(f"{name}.values")
        return Branch(tuple(saved["blocks"]), keys, values, sigmoid=saved["kind"] == "sigmoid")

    def _shares(self, by_name: dict[str, float]) -> dict[Part, float]:
        return {self._parts[name]: share for name, share in by_name.items()}

    def _features(self, stem: str, names: Iterable[str]) -> Features:
        """In fp16, as they are stored."""
        arrays = {self._parts[name]: self._arrays[f"{stem}.{name}"] for name in names}
        return Features({part: torch.from_numpy(array) for part, array in arrays.items()})

    def _or_zeros(self, name: str, *shape: int) -> Tensor:
        return self._tensor(name) if name in self._arrays else torch.zeros(shape, dtype=torch.long)

    def _tensor(self, name: str) -> Tensor:
        tensor = torch.from_numpy(self._arrays[name])
        return tensor.float() if tensor.is_floating_point() else tensor
