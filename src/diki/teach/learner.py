"""Brings a task's file into line with the labels that are pending, a batch at a time."""

import threading
import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from diki.data.labels import label_key
from diki.data.origins import Origin
from diki.data.sketches import SKETCH
from diki.encode.batching import each_result
from diki.encode.encoder import Encoder
from diki.encode.features import ADAPTED, Features
from diki.fit.edit import Edit, Row
from diki.fit.new_images import recognised
from diki.fit.relabelling import Relabelling
from diki.task.examples import Examples, example_digest, example_id
from diki.teach.catalogue import Encoding
from diki.teach.contents import Contents, CurrentContents
from diki.teach.history import Place
from diki.teach.task_file import Snapshot

UNLEARNED = "unlearned"  # the flag of a task that was made by hand and has no file now
_REST = 4  # while pictures keep coming, so many times a solve's duration pass before the next


class Learner:
    def __init__(self, current: CurrentContents, encoder: Encoder):
        self._current, self._catalogue, self._encoder = current, current.catalogue, encoder
        self.solving = threading.RLock()
        self._next_solve = 0.0

    def unencoded(self, contents: Contents) -> list[str]:
        """The pictures that still need a pass, those with a label first."""
        inbox = [each for each in contents.at(None) if each not in contents.encodings]
        return [*_unready(contents), *(each for each in inbox if not contents.pictures[each].error)]

    def behind(self) -> int:
        """How many labelled pictures still need a pass."""
        return len(_unready(self._current()))

    def work(self) -> bool:
        """One batch, and a solve if it is time for one. False if there was nothing to do."""
        contents, size = self._current(), self._encoder.backbone.hardware.batch_size
        if contents.stored.refusal:
            return False
        waiting = self.unencoded(contents)
        is_coming = bool(waiting) and waiting[0] in contents.pending
        if not is_coming or time.monotonic() > self._next_solve:
            self.solve()
        self.encode(waiting[:size])
        return bool(waiting or contents.pending)

    def learn(self, identities: Iterable[str]) -> None:
        """These at once, however many others wait."""
        waiting = set(self.unencoded(self._current()))
        self.encode([each for each in identities if each in waiting])
        self.solve()

    def encode(self, identities: Sequence[str]) -> None:
        """Only those with a label go through the task's branch."""
        contents = self._current()
        examples = contents.stored.examples
        encoder = self._encoder.with_parts(examples.features.parts if examples else ())
        labelled = any(contents.pending.get(each) for each in identities)
        branch = examples.tuning.branch if labelled and examples and examples.tuning else None

        def work(pixels: Tensor, rows: list[int]) -> list[Features]:
            features = encoder.features(pixels, branch).to(torch.float16)
            return [features[[at]] for at in range(len(rows))]

        images = enumerate(map(contents.read, identities))
        results = list(each_result(work, images, encoder.backbone.hardware))
        with self._catalogue.transaction():
            for identity, (image, features) in zip(identities, results, strict=True):
                picture = self._catalogue.pictures.get(identity)  # unless it was deleted meanwhile
                if picture and features:
                    through = contents.stored.branch if branch else None
                    self._catalogue.put_encoding(identity, Encoding(features, through))
                elif picture:
                    self._catalogue.put_picture(replace(picture, error=image.error))
                    self._catalogue.put("pending", {identity: None})

    def solve(self) -> None:
        """Learn every pending label whose picture has been through the model."""
        if not _ready(self._current()):
            return
        with self.solving:
            started, done = time.monotonic(), dict[str, Place]()

            def change(stored: Snapshot) -> Examples | None:
                contents = self._current.teachable()
                done.update(_ready(contents))
                after = self._edited(contents, done)
                if stored.examples and after is None:
                    self._catalogue.set_flag(UNLEARNED, True)
                return after

            self._current.file.revise(change)
            self._settle(done)
            self._next_solve = time.monotonic() + _REST * (time.monotonic() - started)

    def rename(self, old: str, new: str) -> None:
        """In the task's file, so that the class keeps what a branch has learned of it."""

        def change(stored: Snapshot) -> Examples | None:
            if not stored.examples or label_key(old) not in stored.examples.classes.positions:
                return stored.examples
            features_of = partial(_kept_features, self._current())
            edit = Edit(self._encoder.backbone, features_of, Relabelling({old: new}, None))
            return edit.applied(stored.examples, (), [], set())[0]

        self._current.file.revise(change)

    def _edited(self, contents: Contents, moves: dict[str, Place]) -> Examples | None:
        before, features_of = contents.stored.examples, partial(_kept_features, contents)
        labelled = {each: to for each, to in moves.items() if to and each in contents.places}
        if not labelled and moves.keys().isdisjoint(contents.stored.rows):
            return before
        if not labelled and moves.keys() >= contents.stored.rows.keys():
            return None
        if before is None:
            encodings = [contents.encodings[each].features for each in labelled]
            parts = [p for p in encodings[0].parts if all(p in each.parts for each in encodings)]
            like = encodings[0].only(part for part in parts if part != ADAPTED)
            before = Examples.none(like, replace(contents.preprocessing, levels=None))
        if any(contents.pictures[it].is_deep for it in labelled if it in contents.pictures):
            before = replace(before, preprocessing=contents.preprocessing)
        encoded = {example_digest(each) for each in labelled if each in contents.encodings}
        before = recognised(before, encoded, features_of)
        rows = [_row(contents, each, label) for each, label in labelled.items()]
        forgotten = {example_digest(each) for each, label in moves.items() if label is None}
        described = {name: contents.description(name) for name in contents.classes.values()}
        edit = Edit(self._encoder.backbone, features_of, descriptions=described)
        return edit.applied(before, [*labelled.values()], rows, forgotten)[0]

    def _settle(self, done: dict[str, Place]) -> None:
        """A picture that was moved again meanwhile stays pending."""
        with self._catalogue.transaction():
            unmoved = done.items() & self._catalogue.table("pending").items()
            self._catalogue.remove("pending", [each for each, _ in unmoved])
            contents = self._current()
            learned = contents.stored.labels
            staying = {learned[each] for each in learned.keys() - contents.pending.keys()}
            self._catalogue.remove("classes", staying)
            if contents.stored.task:
                self._catalogue.set_flag(UNLEARNED, False)


def _ready(contents: Contents) -> dict[str, Place]:
    """A task's last examples stay while others are on their way, or it would lose its branch."""
    ready = {each: to for each, to in contents.pending.items() if _is_ready(contents, each)}
    is_emptying = not any(ready.values()) and ready.keys() >= contents.stored.rows.keys()
    return {} if is_emptying and len(ready) < len(contents.pending) else ready


def _unready(contents: Contents) -> list[str]:
    return [each for each in contents.pending if not _is_ready(contents, each)]


def _is_ready(contents: Contents, identity: str) -> bool:
    """Its pending label can be learned without a pass."""
    stored = contents.stored
    if not contents.pending[identity] or identity in stored.rows:
        return True
    if identity not in contents.pictures:  # a kill kept its file from the disk, so it is dropped
        return True
    if (encoding := contents.encodings.get(identity)) is None:
        return False
    wanted = stored.examples.features.parts if stored.examples else {}
    has_parts = wanted.keys() <= encoding.features.parts.keys()
    return has_parts and stored.branch in (None, encoding.branch)


def _row(contents: Contents, identity: str, label: str) -> Row:
    """What it leaves out, an example that the task has keeps."""
    known, labels = example_digest(identity), frozenset([label_key(label)])
    if picture := contents.pictures.get(identity):
        upload = [Origin(picture.file, str(contents.folder.absolute()))] if picture.file else []
        sketch = np.frombuffer(picture.sketch or bytes(2 * SKETCH), np.float16)
        return Row(
            known, labels, (*upload, *picture.origins), picture.group, [*picture.size], sketch
        )
    examples, row = contents.stored.examples, contents.stored.rows[identity]
    assert examples
    return Row(known, labels, (), 0, examples.sizes[row].tolist(), examples.sketches[row].numpy())


def _kept_features(contents: Contents, digests: Sequence[int], like: Examples) -> Features:
    encodings = (contents.encodings[example_id(each)] for each in digests)
    return Features.join([each.features.only(like.features.parts) for each in encodings])
