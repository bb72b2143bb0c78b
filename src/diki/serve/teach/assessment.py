"""How a task stands, class by class, and what would help it most."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice

from diki.data.labels import label_key
from diki.model.examples import LEAST_TO_HOLD_OUT
from diki.model.task import Fitted
from diki.results import Confusion

SURE_SUSPECT = 0.8  # from this score on, a suspect is more often mislabelled than merely hard
_CONFUSIONS = 5
_PIECES_OF_ADVICE = 3
_ENOUGH = 10  # pictures in a class, below which more are the surest help
_GOOD_RECALL = 0.9
_WIDE_INTERVAL = 0.1


@dataclass(frozen=True)
class Advice:
    kind: str  # "classes", "add", "suspects", "inbox" or "ship"
    text: str
    label: str | None = None  # the class that it is about


@dataclass(frozen=True)
class Assessment:
    """A task's figures, from left-out answers as in `learn`'s report, or None without any."""

    accuracy: float | None = None
    accuracy_interval: tuple[float, float] | None = None
    zero_shot_accuracy: float | None = None
    held_out: int = 0
    groups: int = 0
    recall: dict[str, float] = field(default_factory=dict)  # of the classes that could be judged
    confused: list[Confusion] = field(default_factory=list)  # the most frequent first


def assess(fitted: Fitted | None) -> Assessment:
    if fitted is None or (accuracy := fitted.accuracy) is None:
        return Assessment()
    mistakes = accuracy.mistakes
    commonest = sorted(mistakes, key=lambda pair: (-mistakes[pair], pair))[:_CONFUSIONS]
    return Assessment(
        accuracy=accuracy.learned,
        accuracy_interval=accuracy.interval,
        zero_shot_accuracy=accuracy.zero_shot,
        held_out=accuracy.images,
        groups=accuracy.groups,
        recall={each.label: each.recall for each in accuracy.recalls},
        confused=[Confusion(*pair, mistakes[pair]) for pair in commonest],
    )


def advise(
    found: Assessment, counts: Mapping[str, int], *, inbox: int, sure_suspects: int
) -> list[Advice]:
    """Give advice, the most useful first. `counts` has the size of every class, even if empty."""
    return list(islice(_advice(found, counts, inbox, sure_suspects), _PIECES_OF_ADVICE)) or [
        Advice("ship", "Nothing stands out. Try pictures from another day or camera, then ship it.")
    ]


def _advice(
    found: Assessment, counts: Mapping[str, int], inbox: int, sure_suspects: int
) -> Iterator[Advice]:
    if not counts:
        yield Advice("classes", "Add a class for each kind of picture that you want told apart.")
        if inbox:
            yield Advice("inbox", "Or name a group of look-alikes in the inbox.")
        return
    smallest = min(counts, key=lambda name: (counts[name], label_key(name)))
    if counts[smallest] < _ENOUGH:
        has = counts[smallest] or "none"
        text = f"Add pictures of “{smallest}”. It has {has}, and {_ENOUGH} are a good start."
        yield Advice("add", text, smallest)
    if len(counts) == 1:
        yield Advice("classes", "Add a second class. With one, it only tells usual from unknown.")
    elif found.accuracy is None and counts[smallest] >= LEAST_TO_HOLD_OUT:
        yield Advice("add", "Add more varied pictures. Near-copies cannot test each other.")
    if sure_suspects:
        what = "1 label that looks" if sure_suspects == 1 else f"{sure_suspects} labels that look"
        yield Advice("suspects", f"Check {what} wrong.")
    if inbox:
        yield Advice("inbox", "Label the first pictures in the inbox. They teach it most.")
    weakest = min(found.recall, key=found.recall.__getitem__, default=None)
    if weakest and found.recall[weakest] < _GOOD_RECALL and weakest in counts:
        rival = next((pair.predicted for pair in found.confused if pair.label == weakest), None)
        how = f", above all ones that look like “{rival}”" if rival else ""
        if weakest != smallest or counts[smallest] >= _ENOUGH:
            yield Advice("add", f"Add pictures of “{weakest}”, its weakest class{how}.", weakest)
    if (span := found.accuracy_interval) and span[1] - span[0] > _WIDE_INTERVAL:
        yield Advice("add", "Add pictures to every class, to measure the accuracy more closely.")
