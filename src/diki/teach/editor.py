"""What a teacher can do to a task. Each action is on the disk when it returns, and can be undone.

An action says where it saw each picture, and leaves alone one that is no longer there. That is how
two people at one task lose none of each other's work.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from diki.data.labels import distinct_labels, label_key, tidy_label
from diki.errors import ConflictError
from diki.teach.catalogue import Encoding, Entry, Picture
from diki.teach.contents import Contents, CurrentContents, Place
from diki.teach.history import HELD_BYTES, History, Step
from diki.teach.learner import Learner

Move = tuple[str, Place, Place]  # a picture's id, where it was seen, and where it is to go


@dataclass(frozen=True)
class Done:
    step: int | None  # to undo it by; None if nothing changed, or it cannot be undone
    text: str
    skipped: int = 0  # pictures that someone had moved or deleted meanwhile


class Editor:
    def __init__(self, current: CurrentContents, learner: Learner):
        self._current, self._catalogue, self._learner = current, current.catalogue, learner
        self.history = History(self._catalogue)

    def add_class(self, name: str) -> Done:
        with self._catalogue.transaction():
            contents = self._current.teachable()
            (name,) = distinct_labels([name])
            if label_key(name) in contents.classes:
                raise ConflictError(f"There is already a class “{contents.spelling(name)}”.")
            name = tidy_label(name)
            step = Step(f"Added the class “{name}”", new_classes=[name])
            self._declare(contents, [name])
            return self._done(step)

    def add(self, entries: Sequence[Entry], label: Place, joining: int | None = None) -> Done:
        """A picture that the task has takes the label. Given to the inbox, it stays where it is."""
        with self._catalogue.lock:
            contents = self._current.teachable()
            to, by_id = contents.checked(label), {entry.picture.id: entry for entry in entries}
            step = Step(f"to {_called(to)}", "Added")
            step.added = [(each, to) for each in by_id if each not in contents.places]
            moves = [(each, contents.places[each], to) for each in by_id if each in contents.places]
            lacking = [it for each, it in by_id.items() if not _has_file(contents, each)]
            with self._catalogue.transaction():
                self._catalogue.delete(entry.picture.id for entry in lacking)  # any damaged file
                self._catalogue.add(lacking)
                step.moved, step.new_classes = self._move(contents, moves if to else [], [to])
                if to:  # an example that only got its picture back takes the picture's name
                    self._catalogue.put("pending", dict.fromkeys(by_id, to))
                done = self._done(step, joining=joining)
            self._catalogue.write_files(lacking)
            return done

    def move(self, moves: Sequence[Move]) -> Done:
        with self._catalogue.transaction():
            contents = self._current.teachable()
            checked = {to: contents.checked(to) for _, _, to in moves}
            found = [(each, at, checked[to]) for each, at, to in moves if contents.is_at(each, at)]
            moved, new_classes = self._move(contents, found)
            targets = {to for _, _, to in moved}
            text = f"to {_called(*targets)}" if len(targets) == 1 else f"to {len(targets)} classes"
            step = Step(text, "Moved", moved, new_classes=new_classes)
            return self._done(step, len(moves) - len(found))

    def confirm(self, labels: dict[str, str]) -> None:
        """Their pictures are no suspects for as long as they keep these labels."""
        with self._catalogue.transaction():
            contents = self._current.teachable()
            kept = {each: label for each, label in labels.items() if contents.is_at(each, label)}
            self._catalogue.put("confirmed", kept)

    def delete(self, pictures: Sequence[tuple[str, Place]]) -> Done:
        with self._catalogue.lock:
            contents = self._current.teachable()
            found = dict(pair for pair in pictures if contents.is_at(*pair))
            step = Step("", "Deleted", deleted=list(found.items()))
            return self._delete(contents, step, len(dict(pictures)) - len(found))

    def delete_class(self, name: str) -> Done:
        with self._catalogue.lock:
            contents = self._current.teachable()
            name = contents.known_class(name)
            step = Step(f"Deleted the class “{name}”", old_classes=_described(contents, name))
            step.deleted = [(each, name) for each in contents.at(name)]
            return self._delete(contents, step)

    def rename(self, old: str, new: str, *, merge: bool) -> Done:
        """Onto another class's name, only with `merge`."""
        with self._learner.solving:
            contents = self._current.teachable()
            old, (new,) = contents.known_class(old), distinct_labels([new])
            if label_key(new) in contents.classes.keys() - {label_key(old)}:
                new = contents.spelling(new)
                if not merge:
                    raise ConflictError(f"There is already a class “{new}”. Merge the two instead.")
                step = Step(f"Merged “{old}” into “{new}”", old_classes=_described(contents, old))
                step.moved = [(each, old, new) for each in contents.at(old)]
            else:
                new = tidy_label(new)
                step = Step(f"Renamed “{old}” to “{new}”", renamed=(old, new))
            self._rename(old, new)
            return self._done(step)

    def undo(self, number: int) -> Done:
        with self._catalogue.lock:
            step, entries = self.history.get(number)
            if not step.renamed:
                return self._reverse(number, step, entries)
        with self._learner.solving:
            contents, (old, new) = self._current.teachable(), step.renamed
            if label_key(old) in contents.classes.keys() - {label_key(new)}:
                raise ConflictError(f"There is another class “{old}” now. Rename that one first.")
            self._rename(contents.known_class(new), old)
            self.history.remove(number)
        return Done(None, f"Undone: {step}")

    def _reverse(self, number: int, step: Step, entries: list[Entry]) -> Done:
        contents = self._current.teachable()
        moves = [(each, to, at) for each, at, to in step.moved if contents.is_at(each, to)]
        added = {each: at for each, at in step.added if contents.is_at(each, at)}
        back = {each: at for each, at in step.deleted if each not in contents.places}
        entries = [entry for entry in entries if entry.picture.id in back]
        with self._catalogue.transaction():
            self._move(contents, moves)
            self._declare(contents, [*added.values(), *back.values()])
            self._catalogue.put("classes", step.old_classes)
            self._catalogue.add(entries)
            self._catalogue.put("pending", dict.fromkeys(added) | back)
            self._dismiss(step.new_classes)
            self.history.remove(number)
        self._catalogue.write_files(entries)
        self._catalogue.delete(added)
        skipped = step.pictures - len(moves) - len(added) - len(back)
        return Done(None, f"Undone: {step}", skipped)

    def _move(
        self, contents: Contents, moves: Sequence[Move], also: Sequence[Place] = ()
    ) -> tuple[list[Move], list[str]]:
        """The moves that were any, and the classes that they or `also` made."""
        moved = [move for move in moves if not contents.is_at(move[0], move[2])]
        new_classes = self._declare(contents, [*also, *(it for move in moved for it in move[1:])])
        leaving = {each for each, _, to in moved if to is None} - self._catalogue.pictures.keys()
        self._catalogue.add(_entry_of_example(contents, each) for each in leaving)
        self._catalogue.put("pending", {each: to for each, _, to in moved})
        return moved, new_classes

    def _delete(self, contents: Contents, step: Step, skipped: int = 0) -> Done:
        identities = [each for each, _ in step.deleted]
        uploads = [contents.pictures[each] for each in identities if each in contents.pictures]
        can_undo = sum(picture.bytes for picture in uploads) <= HELD_BYTES
        held = [self._entry(contents, each) for each in identities] if can_undo else []
        with self._catalogue.transaction():
            self._declare(contents, [at for _, at in step.deleted])
            self._dismiss(step.old_classes)
            self._catalogue.put("pending", dict.fromkeys(identities))
            done = self._done(step, skipped) if can_undo else Done(None, str(step), skipped)
        self._catalogue.delete(identities)
        if done.step:
            self.history.hold(done.step, held)
        return done

    def _entry(self, contents: Contents, identity: str) -> Entry:
        if identity in contents.pictures:
            return self._catalogue.entry(identity)
        return _entry_of_example(contents, identity)

    def _rename(self, old: str, new: str) -> None:
        self._learner.rename(old, new)
        with self._catalogue.transaction():
            for table in ("pending", "confirmed"):
                labels = self._catalogue.table(table).items()
                renamed = [each for each, it in labels if it and label_key(it) == label_key(old)]
                self._catalogue.put(table, dict.fromkeys(renamed, new))
            description = self._catalogue.table("classes").get(old, old)
            self._dismiss([old])
            if label_key(new) not in self._current().classes:
                self._catalogue.put("classes", {new: new if description == old else description})

    def _declare(self, contents: Contents, places: Iterable[Place]) -> list[str]:
        """So that a class outlives its last picture. It gives those that are new."""
        names = {label_key(name): contents.spelling(name) for name in set(places) if name}
        distinct_labels([*contents.classes.values(), *names.values()])  # refuses too many
        for name in names.values():
            self._catalogue.put("classes", _described(contents, name))
        return [name for key, name in names.items() if key not in contents.classes]

    def _dismiss(self, names: Iterable[str]) -> None:
        """A class that still has pictures stays."""
        self._catalogue.write("DELETE FROM classes WHERE name = ?", zip(names))

    def _done(self, step: Step, skipped: int = 0, joining: int | None = None) -> Done:
        if step.verb and not step.pictures:
            return Done(joining, "Nothing changed", skipped)
        return Done(self.history.record(step, joining), str(step), skipped)


def _called(place: Place) -> str:
    return "the inbox" if place is None else f"“{place}”"


def _described(contents: Contents, name: str) -> dict[str, str]:
    return {name: contents.description(name)}


def _has_file(contents: Contents, identity: str) -> bool:
    picture = contents.pictures.get(identity)
    return bool(picture and picture.file and not picture.error)


def _entry_of_example(contents: Contents, identity: str) -> Entry:
    """One from elsewhere, with all that it takes to learn it again without its picture."""
    examples, row = contents.stored.examples, contents.stored.rows[identity]
    assert examples
    width, height = examples.sizes[row].tolist()
    group = int(examples.given_groups[row])
    picture = Picture(identity, None, 0, examples.names[row], (width, height), group)
    return Entry(picture, encoding=Encoding(examples.features[[row]], contents.stored.branch))
