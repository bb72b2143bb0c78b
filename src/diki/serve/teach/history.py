"""The last steps that changed a task, each kept as what would reverse it.

A step is undone picture by picture, and only where nothing has moved the picture since. So any
step can be undone in any order, and no one's later work is lost by it.
"""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field

from diki.data.labels import label_key
from diki.errors import NotFoundError
from diki.serve.teach.catalogue import Catalogue, Entry, Picture

Place = str | None  # a class's name, or None for the inbox

STEPS = 30
HELD_BYTES = 256 * 2**20


@dataclass
class Step:
    text: str
    verb: str = ""  # if there is one, it and the number of pictures go before the text
    moved: list[tuple[str, Place, Place]] = field(default_factory=list)  # id, from, to
    added: list[tuple[str, Place]] = field(default_factory=list)
    deleted: list[tuple[str, Place]] = field(default_factory=list)
    new_classes: list[str] = field(default_factory=list)
    old_classes: dict[str, str] = field(default_factory=dict)  # with their descriptions
    renamed: tuple[str, str] | None = None  # or merged, if there is an old class
    confirmed: list[str] = field(default_factory=list)

    @property
    def pictures(self) -> int:
        return len(self.moved) + len(self.added) + len(self.deleted) + len(self.confirmed)

    def take_in(self, earlier: "Step") -> None:
        """Merge in an earlier step. A picture in both goes from its first place to its last."""
        moves = [*earlier.moved, *self.moved]
        first = {each: at for each, at, _ in reversed(moves)}
        last = {each: to for each, _, to in moves}
        added = {each: last.get(each, to) for each, to in (*earlier.added, *self.added)}
        self.added = list(added.items())
        self.moved = [(each, first[each], to) for each, to in last.items() if each not in added]
        self.new_classes[:0] = earlier.new_classes
        self.text = self.text if self.text == earlier.text else ""

    def __str__(self) -> str:
        count = f"{self.pictures:,} picture" + "s" * (self.pictures != 1)
        return f"{self.verb} {count} {self.text}".strip() if self.verb else self.text


def can_hold(pictures: Iterable[Picture]) -> bool:
    return sum(picture.file_size for picture in pictures) <= HELD_BYTES


class History:
    """The steps that can be undone. Deleted pictures stay in memory only, never on the disk."""

    def __init__(self, catalogue: Catalogue):
        self._catalogue = catalogue
        self._held: dict[int, list[Entry]] = {}
        with catalogue.parsing():
            saved = catalogue.table("steps").items()
            self._steps = {number: Step(**json.loads(text)) for number, text in saved}
        for number in [number for number, step in self._steps.items() if step.deleted]:
            self.remove(number)

    def steps(self) -> dict[int, Step]:
        with self._catalogue.lock:
            return dict(self._steps)

    def record(self, step: Step, joining: int | None = None) -> int:
        """Record a step. With `joining`, merge it into that step, as for pieces of one upload."""
        with self._transaction():
            if (earlier := self._steps.get(joining or 0)) and earlier.verb == step.verb:
                step.take_in(earlier)
            else:
                joining = None
            number = joining or self._catalogue.next_step()
            self._catalogue.put("steps", {number: json.dumps(asdict(step))})
            self._steps[number] = step
            for old in list(self._steps)[:-STEPS]:
                self.remove(old)
        return number

    def became(self, place: Place, *, after: int = 0) -> Place:
        """Give the name that later steps have renamed a class to, or merged it into."""
        for number, step in self.steps().items():
            old, new = step.renamed or ("", "")
            if place and number > after and label_key(old) == label_key(place):
                place = new
        return place

    def hold(self, number: int, entries: list[Entry]) -> None:
        """Keep deleted pictures for undo. The oldest deletions make room, and become final."""
        with self._transaction():
            self._held[number] = entries
            while not can_hold(entry.picture for its in self._held.values() for entry in its):
                self.remove(min(self._held))

    def get(self, number: int) -> tuple[Step, list[Entry]]:
        if number not in self._steps:
            raise NotFoundError("That step has been undone already, or is too old to undo.")
        return self._steps[number], self._held.get(number, [])

    def remove(self, number: int) -> None:
        with self._transaction():
            self._catalogue.remove("steps", [number])
            self._steps.pop(number, None)
            self._held.pop(number, None)

    def clear(self) -> None:
        for number in self.steps():
            self.remove(number)

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        """Open a catalogue transaction that also rolls back the steps in memory if it fails."""
        with self._catalogue.transaction():
            steps, held = dict(self._steps), dict(self._held)

            def restore() -> None:
                self._steps, self._held = steps, held

            self._catalogue.if_failed(restore)
            yield
