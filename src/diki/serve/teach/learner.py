"""The learner brings a task's file into line with the pending labels, a batch at a time."""

import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import PurePath

import torch
from torch import Tensor

from diki.backbone.encoder import ADAPTED, Encoder, Features, each_result
from diki.data.labels import distinct_labels, label_key
from diki.data.origins import Origin, example_digest, example_id
from diki.errors import MissingPicturesError
from diki.model.examples import Classes, Examples
from diki.model.frames import inspecting
from diki.model.pictures import Pictures
from diki.model.retrain import Revised
from diki.model.sketches import stacked_sketches
from diki.model.update import Renaming, apply_changes, with_digests
from diki.serve.teach.catalogue import Encoding
from diki.serve.teach.contents import GOOD, Contents, CurrentContents
from diki.serve.teach.history import Place
from diki.serve.teach.snapshot import Snapshot

UNLEARNED = "unlearned"  # the flag of a task that was made by hand and has no file now
_REST = 4  # while pictures keep coming, the pause after a solve is this many times its duration


class Learner:
    def __init__(self, current: CurrentContents, encoder: Encoder):
        self._current, self._catalogue, self._encoder = current, current.catalogue, encoder
        self.solving = threading.RLock()
        self._next_solve = 0.0

    def unencoded(self, contents: Contents) -> list[str]:
        """List the pictures that still need encoding, those with a label first."""
        inbox = [each for each in contents.at(None) if each not in contents.encodings]
        return [*_unready(contents), *(each for each in inbox if not contents.pictures[each].error)]

    def behind(self) -> int:
        """Count the labelled pictures that still need encoding."""
        return len(_unready(self._current()))

    def work(self) -> bool:
        """Encode one batch, and solve if it is time. Return False if there was nothing to do."""
        contents, size = self._current(), self._encoder.backbone.hardware.batch_size
        if contents.stored.refusal:
            return False
        waiting = self.unencoded(contents)
        is_coming = bool(waiting) and waiting[0] in contents.pending
        if not is_coming or time.monotonic() > self._next_solve:
            self.solve()
        self.encode(waiting[:size])
        if not waiting and not contents.pending:
            self.mark_good()
        return bool(waiting or contents.pending)

    def learn(self, identities: Iterable[str]) -> None:
        """Encode and learn these pictures at once, however many others wait."""
        waiting = set(self.unencoded(self._current()))
        self.encode([each for each in identities if each in waiting])
        self.solve()

    def encode(self, identities: Sequence[str]) -> None:
        """Encode pictures and keep their features. The branch runs only if some have a label."""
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
            started, done, deleted = time.monotonic(), dict[str, Place](), set[int]()

            def change(stored: Snapshot) -> Revised | None:
                contents = self._current.teachable()
                done.update(_ready(contents))
                deleted.update(map(example_digest, done.keys() - contents.places.keys()))
                after = self._edited(contents, done)
                if stored.examples and after is None:
                    self._catalogue.set_flag(UNLEARNED, True)
                with self._catalogue.lock:  # a good class that is emptied stays marked
                    is_lost = stored.good and not (after and after.examples.frames)
                    if is_lost and self._catalogue.setting(GOOD) is None:
                        self._catalogue.set_setting(GOOD, stored.good)
                return after

            self._current.file.revise(change, deleted)
            self._settle(done)
            self._next_solve = time.monotonic() + _REST * (time.monotonic() - started)

    def mark_good(self) -> None:
        """Give the task's file the good class that was marked. That reads the pictures again."""
        if not self._current().is_marking:
            return
        with self.solving:
            contents = self._current()
            wanted, known = contents.pending_good, contents.stored.labels.values()
            if wanted is None or (wanted and label_key(wanted) not in map(label_key, known)):
                return

            def change(stored: Snapshot) -> Revised | None:
                if not stored.examples or (stored.good or "") == wanted:
                    return stored.unchanged
                if not wanted:
                    after = replace(stored.examples, frames=None)
                    return Revised(after, [], said="Stopped looking for defects.")
                after = inspecting(
                    stored.examples, wanted, Pictures(Encoder(self._encoder.backbone))
                )
                return Revised(after, [], said=f"Marked {wanted!r} as the good class.")

            with asking_for_pictures():
                self._current.file.revise(change)
            with self._catalogue.lock:
                if self._catalogue.setting(GOOD) == wanted:
                    self._catalogue.set_setting(GOOD, None)

    def rename(self, old: str, new: str) -> None:
        """Rename a class in the task's file, so it keeps what a branch has learned of it."""

        def change(stored: Snapshot) -> Revised | None:
            if not stored.examples or label_key(old) not in stored.examples.classes.positions:
                return stored.unchanged
            before, encode = stored.examples, partial(_kept_features, self._current())
            backbone, renaming = self._encoder.backbone, Renaming({old: new})
            updated = apply_changes(
                before, before.take(slice(0)), backbone, encode, renaming=renaming
            )
            return Revised(updated.examples, [], changes=updated.changes)

        self._current.file.revise(change)

    def _edited(self, contents: Contents, moves: dict[str, Place]) -> Revised | None:
        before, encode = contents.stored.examples, partial(_kept_features, contents)
        labelled = {each: to for each, to in moves.items() if to and each in contents.places}
        if not labelled and moves.keys().isdisjoint(contents.stored.rows):
            return contents.stored.unchanged
        if not labelled and moves.keys() >= contents.stored.rows.keys():
            return None
        if before is None:
            encodings = [contents.encodings[each].features for each in labelled]
            parts = [p for p in encodings[0].parts if all(p in each.parts for each in encodings)]
            like = encodings[0].only(part for part in parts if part != ADAPTED)
            view = replace(contents.preprocessing, levels=None)
            before = Examples.of(Classes.named(()), view, [], features=like[:0])
        if any(contents.pictures[it].is_deep for it in labelled if it in contents.pictures):
            before = replace(before, preprocessing=contents.preprocessing)
        encoded = {example_digest(each) for each in labelled if each in contents.encodings}
        before = with_digests(before, encoded, encode)
        new, backbone = _new_examples(contents, labelled), self._encoder.backbone
        forgotten = {example_digest(each) for each, label in moves.items() if label is None}
        described = {name: contents.description(name) for name in contents.classes.values()}
        updated = apply_changes(
            before, new, backbone, encode, forgotten=forgotten, descriptions=described
        )
        return Revised(updated.examples, [], changes=updated.changes)

    def _settle(self, done: dict[str, Place]) -> None:
        """Clear the pending labels that were learned. A picture moved meanwhile stays pending."""
        with self._catalogue.transaction():
            unmoved = done.items() & self._catalogue.table("pending").items()
            self._catalogue.remove("pending", [each for each, _ in unmoved])
            contents = self._current()
            learned = contents.stored.labels
            staying = {learned[each] for each in learned.keys() - contents.pending.keys()}
            self._catalogue.remove("classes", staying)
            if contents.stored.task:
                self._catalogue.set_flag(UNLEARNED, False)


@contextmanager
def asking_for_pictures() -> Iterator[None]:
    """Name missing pictures without their folders, and with the remedy that the page has."""
    try:
        yield
    except MissingPicturesError as error:
        remedy = "Drop them on their classes again, or delete those examples."
        names = [PurePath(each).name for each in error.missing]
        raise MissingPicturesError(error.args[0], names, remedy) from None


def _ready(contents: Contents) -> dict[str, Place]:
    """Pick the pending labels that can be learned now.

    A task's last examples stay while others are on their way, or it would lose its branch.
    """
    ready = {each: to for each, to in contents.pending.items() if _is_ready(contents, each)}
    is_emptying = not any(ready.values()) and ready.keys() >= contents.stored.rows.keys()
    return {} if is_emptying and len(ready) < len(contents.pending) else ready


def _unready(contents: Contents) -> list[str]:
    return [each for each in contents.pending if not _is_ready(contents, each)]


def _is_ready(contents: Contents, identity: str) -> bool:
    """Say whether a picture's pending label can be learned without encoding it."""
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


def _new_examples(contents: Contents, labels: dict[str, str]) -> Examples:
    """Make examples of pictures that got a label. One that the task has keeps origins and group."""
    classes, pictures = Classes.named(distinct_labels(labels.values())), []
    for identity in labels:
        if (picture := contents.pictures.get(identity)) and picture.file:
            upload = Origin(picture.file, str(contents.folder.absolute()))
            picture = replace(picture, origins=(upload, *picture.origins))
        pictures.append(picture or contents.picture_of_example(identity))
    longs = partial(torch.tensor, dtype=torch.long)
    return Examples.of(
        classes,
        contents.preprocessing,
        [(classes.positions[label_key(label)],) for label in labels.values()],
        digests=longs([*map(example_digest, labels)]),
        sketches=stacked_sketches([picture.sketch for picture in pictures]),
        sizes=longs([picture.size for picture in pictures]).view(-1, 2),
        given_groups=longs([picture.group for picture in pictures]),
        origins=tuple(picture.origins for picture in pictures),
    )


def _kept_features(contents: Contents, digests: Tensor, like: Examples) -> Features:
    encodings = (contents.encodings[example_id(each)] for each in digests.tolist())
    return Features.join([each.features.only(like.features.parts) for each in encodings])
