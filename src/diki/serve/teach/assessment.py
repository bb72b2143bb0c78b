"""How a task stands, class by class, and what would help it most."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice

from diki.data.labels import label_key
from diki.model.examples import LEAST_TO_HOLD_OUT
from diki.model.learn import NEARLY_ALWAYS, room_to_gain
from diki.model.task import Fitted
from diki.results import Confusion

SURE_SUSPECT = 0.8  # from this score on, a suspect is more often mislabelled than merely hard
_CONFUSIONS = 5
_PIECES_OF_ADVICE = 3
_ENOUGH = 10  # pictures in a class, below which more are the surest help
_GOOD_RECALL = 0.9
_WIDE_INTERVAL = 0.1
_MUCH_ROOM = 0.1  # with more wrong answers than this, a branch has mostly gained several points


@dataclass(frozen=True)
class Advice:
    kind: str  # "classes", "add", "suspects", "train", "inbox" or "ship"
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
    frozen_accuracy: float | None = None  # without the branch, if the task has one
    # What training may gain: "much", "little" or "nothing". None if it has a branch or no accuracy.
    training_gain: str | None = None


@dataclass(frozen=True)
class Standing:
    """What advice depends on, beside the figures."""

    counts: Mapping[str, int]  # the size of every class, even if it is empty
    good: str | None
    inbox: int
    sure_suspects: int
    is_learning: bool  # so the figures are of fewer pictures than the counts
    may_train: bool


def assess(fitted: Fitted | None) -> Assessment:
    if fitted is None or (accuracy := fitted.accuracy) is None:
        return Assessment()
    mistakes = accuracy.mistakes
    room, has_branch = room_to_gain(accuracy), bool(fitted.task.branch)
    gain = "much" if room > _MUCH_ROOM else "little" if room > 1 - NEARLY_ALWAYS else "nothing"
    commonest = sorted(mistakes, key=lambda pair: (-mistakes[pair], pair))[:_CONFUSIONS]
    return Assessment(
        accuracy=accuracy.learned,
        accuracy_interval=accuracy.interval,
        zero_shot_accuracy=accuracy.zero_shot,
        held_out=accuracy.images,
        groups=accuracy.groups,
        recall={each.label: each.recall for each in accuracy.recalls},
        confused=[Confusion(*pair, mistakes[pair]) for pair in commonest],
        frozen_accuracy=accuracy.frozen if has_branch else None,
        training_gain=None if has_branch else gain,
    )


def advise(found: Assessment, standing: Standing) -> list[Advice]:
    """Give advice, the most useful first."""
    advice = list(islice(_advice(found, standing), _PIECES_OF_ADVICE))
    if advice or standing.is_learning:
        return advice
    text = "Nothing stands out. Try pictures from another day or camera, then ship it."
    return [Advice("ship", text)]


def _advice(found: Assessment, standing: Standing) -> Iterator[Advice]:
    counts, inbox, sure_suspects = standing.counts, standing.inbox, standing.sure_suspects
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
    if len(counts) == 1 and not standing.good:
        yield Advice("classes", "Add a second class, or mark this one as good to look for defects.")
    is_unmeasured = len(counts) > 1 and found.accuracy is None and not standing.is_learning
    if is_unmeasured and counts[smallest] >= LEAST_TO_HOLD_OUT:
        yield Advice("add", "Add more varied pictures. Near-copies cannot test each other.")
    if sure_suspects:
        what = "1 label that looks" if sure_suspects == 1 else f"{sure_suspects} labels that look"
        yield Advice("suspects", f"Check {what} wrong.")
    if found.training_gain == "much" and standing.may_train and counts[smallest] >= _ENOUGH:
        yield Advice("train", "Train a branch. At this accuracy, that is likely to pay.")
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
