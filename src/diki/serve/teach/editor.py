"""What a teacher can do to a task. Each action is on the disk when it returns, and can be undone.

An action says where it saw each picture, and leaves alone one that is no longer there. That is how
two people at one task lose none of each other's work.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from diki.data.images import Preprocessing
from diki.data.labels import DEFAULT_TEMPLATE, distinct_labels, label_key, tidy_label
from diki.errors import ConflictError, DikiError, IrreversibleError, LaterStepsError, NotFoundError
from diki.serve.teach.catalogue import Encoding, Entry
from diki.serve.teach.contents import GOOD, KEYS, Contents, CurrentContents
from diki.serve.teach.history import Place, Step, can_hold
from diki.serve.teach.learner import Learner

Move = tuple[str, Place, Place]  # a picture's id, where it was seen, and where it is to go
# What a label that is no class's name now stands for: a new class, the class that it was renamed
# to, or that class if there is one and else a new one.
Meaning = Literal["new", "existing", "either"]


@dataclass(frozen=True)
class Done:
    step: int | None  # to undo it by; None if nothing changed, or it cannot be undone
    text: str
    skipped: int = 0  # pictures that someone had moved or deleted meanwhile


class Editor:
    def __init__(self, current: CurrentContents, learner: Learner):
        self._current, self._catalogue, self._learner = current, current.catalogue, learner
        self.history = current.history

    def add_class(self, name: str) -> Done:
        with self._catalogue.transaction():
            contents = self._begin()
            (name,) = distinct_labels([name])
            if label_key(name) in contents.classes:
                raise ConflictError(f"There is already a class “{contents.spelling(name)}”.")
            name = tidy_label(name)
            step = Step(f"Added the class “{name}”", new_classes=[name])
            self._declare(contents, [name])
            return self._done(step)

    def add(
        self,
        entries: Sequence[Entry],
        preprocessing: Preprocessing,
        label: Place,
        joining: int | None,
        meaning: Meaning,
    ) -> Done:
        """Add pictures, which were read under `preprocessing`, to a class or to the inbox.

        A picture that the task already has moves to that class, but never to the inbox.
        """
        with self._catalogue.transaction():
            contents = self._begin()
            if contents.preprocessing not in (preprocessing, replace(preprocessing, levels=None)):
                raise ConflictError("The task has changed how it reads pictures. Send these again.")
            to = self._resolve(contents, label, meaning)
            by_id = {entry.picture.id: entry for entry in entries}
            known = contents.places.keys() | contents.stored.unpaired
            step = Step(f"to {_called(to)}", "Added")
            step.added = [(each, to) for each in by_id if each not in known]
            moves = [(each, contents.places[each], to) for each in by_id if each in contents.places]
            lacking = [it for each, it in by_id.items() if not _has_file(contents, each)]
            self._catalogue.delete(entry.picture.id for entry in lacking)  # any damaged file
            self._catalogue.add(lacking)
            if to and entries:
                step.moved, step.new_classes = self._move(contents, moves, [to])
                self._catalogue.put("pending", dict.fromkeys(by_id, to))
            if entries:
                self._read_under(preprocessing)
            return self._done(step, joining=joining)

    def move(self, moves: Sequence[Move], meaning: Meaning) -> Done:
        with self._catalogue.transaction():
            contents = self._begin()
            meant = {to: self._resolve(contents, to, meaning) for to in {to for _, _, to in moves}}
            found, skipped = [], set[Move]()
            for each, at, to in moves:
                if contents.is_at(each, at):
                    found.append((each, at, meant[to]))
                elif not contents.is_at(each, meant[to]):  # there, if the request came twice
                    skipped.add((each, at, to))
            moved, new_classes = self._move(contents, found)
            targets = {to for _, _, to in moved}
            text = f"to {_called(*targets)}" if len(targets) == 1 else f"to {len(targets)} classes"
            step = Step(text, "Moved", moved, new_classes=new_classes)
            return self._done(step, len(skipped))

    def confirm(self, labels: dict[str, str]) -> Done:
        """Confirm labels, so that their pictures are not suspects while they keep them."""
        with self._catalogue.transaction():
            contents = self._begin()
            kept = {
                it: contents.spelling(at) for it, at in labels.items() if contents.is_at(it, at)
            }
            self._catalogue.put("confirmed", kept)
            step = Step("", "Kept the label of", confirmed=[*kept])
            return self._done(step, len(labels) - len(kept))

    def delete(self, pictures: Sequence[tuple[str, Place]], *, for_good: bool) -> Done:
        with self._catalogue.lock:
            contents = self._begin()
            found = dict(pair for pair in pictures if contents.is_at(*pair))
            step = Step("", "Deleted", deleted=list(found.items()))
            done = self._delete(contents, step, for_good)
            return replace(done, skipped=len(dict(pictures)) - len(found))

    def delete_class(self, name: str, *, for_good: bool) -> Done:
        with self._catalogue.lock:
            contents = self._begin()
            name = contents.known_class(name)
            step = Step(f"Deleted the class “{name}”", old_classes=_described(contents, name))
            step.deleted = [(each, name) for each in contents.at(name)]
            step.good = (name, None) if name == contents.good else None
            return self._delete(contents, step, for_good)

    def mark_good(self, name: str | None) -> Done:
        """Mark the class that pictures are searched for defects against, or with None none."""
        with self._catalogue.transaction():
            contents = self._begin()
            name = None if name is None else contents.known_class(name)
            if name == contents.good:
                return Done(None, "Nothing changed")
            if name and not contents.counts[name]:
                raise ConflictError(f"“{name}” has no pictures yet. Add good ones first.")
            text = f"Marked “{name}” as the good class" if name else "Stopped looking for defects"
            self._catalogue.set_setting(GOOD, name or "")
            return self._done(Step(text, good=(contents.good, name)))

    def rename(self, old: str, new: str, *, merge: bool) -> Done:
        """Rename a class. It may take another class's name only with `merge`."""
        with self._learner.solving:
            contents = self._begin()
            old, (new,) = contents.known_class(old), distinct_labels([new])
            if label_key(new) in contents.classes.keys() - {label_key(old)}:
                new = contents.spelling(new)
                if not merge:
                    raise ConflictError(f"There is already a class “{new}”. Merge the two instead.")
                step = Step(f"Merged “{old}” into “{new}”", old_classes=_described(contents, old))
                step.moved = [(each, old, new) for each in contents.at(old)]
                step.good = (old, new) if old == contents.good else None
            else:
                new = tidy_label(new)
                step = Step(f"Renamed “{old}” to “{new}”")
            step.renamed = old, new
            done = self._done(step)  # first, so that no merge is ever without its undo
            try:
                self._learner.rename(old, new)
            except DikiError:
                self.history.remove(done.step or 0)
                raise
            self._relabel(old, new, is_merge=bool(step.old_classes))
            return done

    def check_undo(self, number: int, along: Collection[int] = ()) -> list[int]:
        """List the later steps that must be undone first. Refuse unless all are among `along`."""
        later = {each: str(step) for each, step in self.history.resting_on(number).items()}
        if later.keys() - along:
            raise LaterStepsError(
                f"Later steps rest on this one, so nothing was undone: {'; '.join(later.values())}."
                " Undo those first.",
                later,
            )
        return sorted(later, reverse=True)

    def undo(self, number: int, *, for_good: bool) -> Done:
        """Undo a step on which none rests. Undoing an upload can be undone in turn."""
        with self._catalogue.transaction():
            step, entries = self.history.get(number)
            if step.old_classes or not step.renamed:
                self.check_undo(number)
                return self._reverse(number, step, entries, for_good)
        with self._learner.solving:
            self.check_undo(number)
            contents, (old, new) = self._begin(), step.renamed
            if label_key(old) in contents.classes.keys() - {label_key(new)}:
                raise ConflictError(f"There is another class “{old}” now. Rename that one first.")
            new = contents.known_class(new)
            self.history.remove(number)
            try:
                self._learner.rename(new, old)
            except DikiError:
                self.history.record(step)
                raise
            with self._catalogue.transaction():
                self._relabel(new, old, is_merge=False)
                self.history.rename_held(new, old, after=number)
        return Done(None, f"Undone: {step}")

    def _reverse(self, number: int, step: Step, entries: list[Entry], for_good: bool) -> Done:
        """Reverse a step. What was changed outside the history, as by `diki update`, stays."""
        contents = self._begin()
        moves = [(each, to, at) for each, at, to in step.moved if contents.is_at(each, to)]
        added = [(each, at) for each, at in step.added if contents.is_at(each, at)]
        back = {each: at for each, at in step.deleted if each not in contents.places}
        confirmed = self._catalogue.table("confirmed").keys() & step.confirmed
        self.history.undone(number)
        again = self._delete(contents, Step("", "Deleted", deleted=added, is_undo=True), for_good)
        _, new_classes = self._move(self._current(), moves, [*back.values()])
        self._catalogue.put("classes", step.old_classes)
        self._catalogue.add(entry for entry in entries if entry.picture.id in back)
        self._catalogue.put("pending", back)
        self._catalogue.remove("confirmed", confirmed)
        unused = [name for name in step.new_classes if not self.history.hand_on(name, number)]
        self._catalogue.remove("classes", unused)
        if step.good:
            self._catalogue.set_setting(GOOD, step.good[0] or "")
        if step.is_undo:
            again = self._done(
                Step("again", "Added", added=[*back.items()], new_classes=new_classes)
            )
        restored, after = len(moves) + len(added) + len(back) + len(confirmed), self._current()
        skipped = step.pictures - restored
        if not restored and (after.classes, after.good) == (contents.classes, contents.good):
            return Done(None, f"Nothing was left to undo of: {step}", skipped)
        text = again.text if step.is_undo else f"Undone{' in part' * bool(skipped)}: {step}"
        return Done(again.step, text, skipped)

    def _begin(self) -> Contents:
        """Give the contents to act on, and first fix the number keys that their classes have."""
        with self._catalogue.lock:
            contents = self._current.teachable()
            if (keys := self._current.number_keys(contents)) != contents.keys:
                self._catalogue.set_setting(KEYS, keys)
            return contents

    def _read_under(self, preprocessing: Preprocessing) -> None:
        """Save the preprocessing. New levels clear the history, as held pictures used the old."""
        saved = self._catalogue.preprocessing
        if saved and saved.levels and preprocessing.levels is None:
            return
        if saved and saved.levels not in (None, preprocessing.levels):
            self.history.clear()
        self._catalogue.set_preprocessing(preprocessing)

    def _resolve(self, contents: Contents, label: Place, meaning: Meaning) -> Place:
        label = contents.checked(label)
        if meaning == "new" or label is None or label_key(label) in contents.classes:
            return label
        if label_key(became := self.history.became(label)) in contents.classes:
            return contents.spelling(became)
        if meaning == "existing":
            raise NotFoundError(f"There is no class “{label}” any more, so nothing was labelled.")
        return label

    def _move(
        self, contents: Contents, moves: Sequence[Move], also: Sequence[Place] = ()
    ) -> tuple[list[Move], list[str]]:
        """Move pictures. Return the moves that changed a place, and classes they or `also` made."""
        moved = [(it, at, to) for it, at, to in moves if label_key(at or "") != label_key(to or "")]
        leaving = {each for each, _, to in moved if to is None}
        _check_some_stay(contents, leaving)
        new_classes = self._declare(contents, [*also, *(it for move in moved for it in move[1:])])
        unlisted = leaving - self._catalogue.pictures.keys()
        self._catalogue.add(_entry_of_example(contents, each) for each in unlisted)
        self._catalogue.put("pending", {each: to for each, _, to in moved})
        return moved, new_classes

    def _delete(self, contents: Contents, step: Step, for_good: bool) -> Done:
        identities = [each for each, _ in step.deleted]
        _check_some_stay(contents, set(identities))
        can_undo = can_hold(contents.pictures[it] for it in identities if it in contents.pictures)
        if not can_undo and not for_good:
            raise IrreversibleError(
                f"These {len(identities):,} pictures are too large to hold for undo, so deleting "
                "them is for good."
            )
        held = [self._entry(contents, each) for each in identities] if can_undo else []
        with self._catalogue.transaction():
            self._declare(contents, [at for _, at in step.deleted])
            self._catalogue.remove("classes", step.old_classes)
            if step.good:
                self._catalogue.set_setting(GOOD, "")
            self._catalogue.put("pending", dict.fromkeys(identities))
            done = self._done(step) if can_undo else Done(None, f"{step} for good")
            self._catalogue.delete(identities)
            if done.step:
                self.history.hold(done.step, held)
        return done

    def _entry(self, contents: Contents, identity: str) -> Entry:
        if identity in contents.pictures:
            return self._catalogue.entry(identity)
        return _entry_of_example(contents, identity)

    def _relabel(self, old: str, new: str, *, is_merge: bool) -> None:
        """Rename a class in the catalogue, once it has its new name in the task's file."""
        with self._catalogue.transaction():
            for table in ("pending", "confirmed"):
                labels = self._catalogue.table(table).items()
                renamed = [each for each, it in labels if it and label_key(it) == label_key(old)]
                self._catalogue.put(table, dict.fromkeys(renamed, new))
            if self._catalogue.setting(GOOD) == old:
                self._catalogue.set_setting(GOOD, new)
            if not is_merge:
                swap, keys = {new: old, old: new}, self._catalogue.setting(KEYS) or ()
                self._catalogue.set_setting(KEYS, [swap.get(name, name) for name in keys])
            description = self._catalogue.table("classes").get(old, old)
            self._catalogue.remove("classes", [old])
            if label_key(new) not in self._current().classes:
                self._catalogue.put("classes", {new: new if description == old else description})

    def _declare(self, contents: Contents, places: Iterable[Place]) -> list[str]:
        """Record classes, so that they outlive their last picture. Return those that are new."""
        names = {label_key(name): contents.spelling(name) for name in set(places) if name}
        distinct_labels([*contents.classes.values(), *names.values()])  # refuses too many
        for name in names.values():
            self._catalogue.put("classes", _described(contents, name))
        return [name for key, name in names.items() if key not in contents.classes]

    def _done(self, step: Step, skipped: int = 0, joining: int | None = None) -> Done:
        if step.verb and not step.pictures:
            return Done(None, "Nothing changed", skipped)
        return Done(self.history.record(step, joining), str(step), skipped)


def _check_some_stay(contents: Contents, leaving: set[str]) -> None:
    """Refuse to empty a task, and so delete its file, if that would lose a branch or template.

    Undo can bring back only the examples.
    """
    task = contents.stored.task
    is_plain = task is None or (task.branch is None and task.classes.template == DEFAULT_TEMPLATE)
    if leaving and not is_plain and all(it in leaving for it, at in contents.places.items() if at):
        raise ConflictError(
            "With no labelled picture left, the task would lose its branch or its template. Keep "
            "one until there are others, or delete the whole task."
        )


def _called(place: Place) -> str:
    return "the inbox" if place is None else f"“{place}”"


def _described(contents: Contents, name: str) -> dict[str, str]:
    return {name: contents.description(name)}


def _has_file(contents: Contents, identity: str) -> bool:
    picture = contents.pictures.get(identity)
    return bool(picture and picture.file and not picture.error)


def _entry_of_example(contents: Contents, identity: str) -> Entry:
    """Make an entry for an example from elsewhere, so it can be relearned without its picture."""
    examples, row = contents.stored.examples, contents.stored.rows[identity]
    assert examples
    encoding = Encoding(examples.features[[row]], contents.stored.branch)
    return Entry(contents.picture_of_example(identity), encoding=encoding)
