"""A task's contents as its teacher sees them: what is learned, with pending labels on top."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path, PurePath

import numpy as np

from diki.data.images import Decoded, Preprocessing
from diki.data.labels import distinct_labels, label_key, tidy_label
from diki.data.origins import Origins
from diki.errors import NotFoundError, UsageError
from diki.review.neighbours import picture_of
from diki.serve.teach.catalogue import Catalogue, Encoding, Picture
from diki.serve.teach.history import History, Place
from diki.serve.teach.relisting import list_anew, list_lost
from diki.serve.teach.snapshot import Snapshot, TaskFile

GOOD, KEYS = "good", "keys"  # the catalogue's settings for `pending_good` and `keys`
_NUMBER_KEYS = 9


@dataclass(frozen=True, eq=False)
class Contents:
    """A task's contents at one moment. They never change; an action makes new ones."""

    version: int  # the catalogue's
    folder: Path
    stored: Snapshot
    preprocessing: Preprocessing  # under which the pictures have their ids and features
    pictures: dict[str, Picture]
    encodings: dict[str, Encoding]
    pending: dict[str, Place]  # labels not learned yet; None takes an example out of the task
    unlearned_classes: dict[str, str]  # with their descriptions
    pending_good: str | None  # a good class that the file lacks yet, or "" if it is to have none
    keys: list[str | None]  # the class that each number key stood for at the last action

    @cached_property
    def places(self) -> dict[str, Place]:
        """Each picture's place by id: first examples from elsewhere, then uploads as they came."""
        learned = self.stored.labels
        known = [*(each for each in learned if each not in self.pictures), *self.pictures]
        places = {each: self.pending.get(each, learned.get(each)) for each in known}
        return {
            each: None if label is None else self.spelling(label)
            for each, label in places.items()
            if label is not None or each in self.pictures
        }

    @cached_property
    def classes(self) -> dict[str, str]:
        """Each class's name by its `label_key`, in order.

        A class that was deleted is gone at once, though the task's file may still have it.
        """
        learned = self.stored.labels
        used = {label for each, label in learned.items() if each not in self.pending}
        used |= {label for label in self.pending.values() if label is not None}
        if self.stored.refusal and self.stored.task:
            used = set(self.stored.task.classes.names)
        names = {label_key(name): name for name in (*self.unlearned_classes, *used)}
        return {key: names[key] for key in sorted(names)}

    @cached_property
    def _descriptions(self) -> dict[str, str]:
        """Each class's description by its `label_key`."""
        described = list(self.unlearned_classes.items())
        if task := self.stored.task:
            described += task.classes.described.items()
        return {label_key(name): text for name, text in described}

    @cached_property
    def counts(self) -> dict[str, int]:
        counted = Counter(self.places.values())
        return {name: counted[name] for name in self.classes.values()}

    @property
    def good(self) -> str | None:
        """The class that pictures are searched for defects against."""
        name = self.stored.good if self.pending_good is None else self.pending_good
        return self.classes.get(label_key(name or ""))

    @property
    def is_marking(self) -> bool:
        """Whether a change of the good class waits. For a class that was emptied, it rests."""
        if self.pending_good is None or self.stored.refusal:
            return False
        return not self.pending_good or bool(self.good and self.counts[self.good])

    def at(self, place: Place) -> list[str]:
        return [each for each, its in self.places.items() if its == place]

    def spelling(self, label: str) -> str:
        """Spell a label as the class that it matches, or tidy it if it is new."""
        return self.classes.get(label_key(label)) or tidy_label(label)

    def description(self, name: str) -> str:
        return self._descriptions.get(label_key(name), name)

    def checked(self, label: Place) -> Place:
        """Validate a label that someone typed, and give its `spelling`."""
        return None if label is None else self.spelling(*distinct_labels([label]))

    def known_class(self, label: str) -> str:
        if label_key(label) not in self.classes:
            raise NotFoundError(f"There is no class {label!r}. It may have been renamed.")
        return self.spelling(label)

    def is_at(self, identity: str, place: Place) -> bool:
        if place and identity not in self.pending:
            return (identity, label_key(place)) in self.stored.labelled
        return self.places.get(identity, False) == (place and self.spelling(place))

    def origins(self, identity: str) -> Origins:
        if picture := self.pictures.get(identity):
            return picture.origins
        row, examples = self.stored.rows.get(identity), self.stored.examples
        return examples.origins[row] if examples and row is not None else ()

    def picture_of_example(self, identity: str) -> Picture:
        """Describe an example that came from elsewhere as the catalogue does an upload."""
        examples, row = self.stored.examples, self.stored.rows[identity]
        assert examples
        (width, height), group = examples.sizes[row].tolist(), int(examples.given_groups[row])
        sketch = examples.sketches[row].numpy().tobytes()
        return Picture(identity, None, 0, examples.origins[row], (width, height), group, sketch)

    def name(self, identity: str) -> str:
        """Give the original name of a picture's file, as text that can be shown."""
        name = PurePath(next((it.name for it in self.origins(identity)), "")).name
        return name.encode(errors="replace").decode()

    def file(self, identity: str) -> str | None:
        """Give a picture's upload, or else the file it was learned from, which may be stale."""
        if (picture := self.pictures.get(identity)) and picture.file:
            return str(self.folder.absolute() / picture.file)
        return next((origin.path for origin in self.origins(identity)), None)

    def read(self, identity: str) -> Decoded:
        if picture := picture_of(self.file(identity), identity, self.preprocessing):
            return Decoded(None, np.array(picture), None)
        return Decoded(None, None, "Its file is gone or has changed. Add the picture again.")


class CurrentContents:
    """A callable that gives the task's contents as they are now."""

    def __init__(self, catalogue: Catalogue, file: TaskFile, whole_picture: Preprocessing):
        self.catalogue, self.file, self._whole_picture = catalogue, file, whole_picture
        self.history = History(catalogue)
        self._has_looked = False  # for pictures that have no row
        self._last: Contents | None = None

    def __call__(self) -> Contents:
        catalogue = self.catalogue
        with catalogue.lock:
            stored, last = self.file.read(), self._last
            if last and (last.version, last.stored.version) == (catalogue.version, stored.version):
                return last
            self._follow(stored)
            self._last = Contents(
                catalogue.version,
                catalogue.folder,
                stored,
                self._preprocessing(stored),
                dict(catalogue.pictures),
                dict(catalogue.encodings),
                catalogue.table("pending"),
                catalogue.table("classes"),
                catalogue.setting(GOOD),
                catalogue.setting(KEYS) or [],
            )
            return self._last

    def teachable(self) -> Contents:
        contents = self()
        if contents.stored.refusal:
            raise UsageError(contents.stored.refusal)
        return contents

    def number_keys(self, contents: Contents) -> list[str | None]:
        """Give each number key's class. A key is free once no undo can bring its class back."""
        steps = self.history.steps().values()
        taken = {*contents.classes.values(), *(name for it in steps for name in it.old_classes)}
        keys = [name if name in taken else None for name in contents.keys]
        keys += [None] * (_NUMBER_KEYS - len(keys))
        waiting = (name for name in contents.classes.values() if name not in keys)
        return [name or next(waiting, None) for name in keys]

    def _listed_under(self) -> Preprocessing | None:
        """Give the catalogue's preprocessing, without levels if no deep picture is left."""
        saved = self.catalogue.preprocessing
        has_deep = any(picture.is_deep for picture in self.catalogue.pictures.values())
        return saved if has_deep or saved is None else replace(saved, levels=None)

    def _preprocessing(self, stored: Snapshot) -> Preprocessing:
        """Give the task's preprocessing. Its levels may come from pictures not learned yet."""
        own = self._listed_under() or self._whole_picture
        its = stored.task.preprocessing if stored.task else own
        return its if its.levels or its.verbatim else replace(its, levels=own.levels)

    def _follow(self, stored: Snapshot) -> None:
        """Bring the catalogue into line with the task's file, and with the files beside it."""
        catalogue, wanted = self.catalogue, self._preprocessing(stored)
        if self._listed_under() not in (None, wanted, replace(wanted, levels=None)):
            list_anew(catalogue, self.history, wanted)
        if not self._has_looked:
            with catalogue.transaction():  # an enclosing action may yet be refused
                catalogue.if_failed(partial(setattr, self, "_has_looked", False))
                self._has_looked = True
                list_lost(catalogue, wanted)
