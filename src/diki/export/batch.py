"""A stream of predictions: shared among the processes of `torchrun`, written down, and counted."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import chain, islice
from pathlib import Path

from diki import parallel
from diki.data.images import ImageSource, batched
from diki.data.video import VideoFrame
from diki.errors import DikiError
from diki.export.table import Job, Listener, Table
from diki.reporting import Warnings
from diki.results import Prediction, Summary
from diki.review.drift import Tally

Runs = Iterable[Iterable[ImageSource]]
Predict = Callable[[Runs, Callable[[str], None]], Iterator[Prediction]]  # with a way to warn
_BATCHES_A_TURN = 16  # of each process, before the first collects the answers


class Predictions(Iterator[Prediction]):
    """What `iter_predict` returns. Its `summary` counts the answers so far."""

    def __init__(self, predict: Predict, runs: Runs, job: Job, out: Path | None):
        self.tally, table = Tally(job.question.tasks), Table(out, job) if out else None
        # Each gets the rows of an earlier run. The stream holds this list and not `self`, so that
        # it ends, and lets go of its file, as soon as its caller drops it.
        self.on_resumed: list[Listener] = [partial(self.tally.add, resumed=True)]
        self._stream = _recorded(predict, runs, job, table, self.tally, self.on_resumed)

    def __next__(self) -> Prediction:
        return next(self._stream)

    def close(self) -> None:
        self._stream.close()

    def summary(self) -> Summary:
        return self.tally.summary()


def _recorded(
    predict: Predict,
    runs: Runs,
    job: Job,
    table: Table | None,
    tally: Tally,
    on_resumed: list[Listener],
) -> Generator[Prediction, None, None]:
    is_shared = parallel.is_joined()
    if is_shared and len(set(parallel.gather(job.name))) > 1:
        raise DikiError("The processes see different versions of the tasks. Run the job again.")
    with ExitStack() as stack:
        if table:
            begin = partial(stack.enter_context, table.opened(on_resumed))
            if is_shared:
                parallel.once(begin)
            else:
                begin()
            runs = chain((filter(table.lacks, run) for run in runs), [table.unnamed()])
        size = _BATCHES_A_TURN * job.question.backbone.hardware.batch_size
        for found in _shared(predict, runs, size) if is_shared else predict(runs, Warnings().add):
            tally.add(found)
            yield found
            if table:  # only now, so that a kill never skips what the caller does with an answer
                table.append(found)


def _shared(predict: Predict, runs: Runs, size: int) -> Iterator[Prediction]:
    """The first process lists the images and hands them out, and alone yields the answers.

    So they come in the order of one process, and a job can go on with any number of them.
    """
    count, rank = parallel.count(), parallel.rank()
    shares, warnings, said = deque[list[ImageSource]](), list[str](), Warnings()
    answers = predict(iter(shares.popleft, None), warnings.append)
    turns = (turn for run in runs for turn in batched(map(_by_name, run), size * count))
    while turn := parallel.gather(None if rank else next(turns, None))[0]:
        if own := turn[rank::count]:
            shares.append(own)
        found, warned = zip(*parallel.gather(([*islice(answers, len(own))], warnings)), strict=True)
        if not rank:
            said.adding(warning for its in warned for warning in its)
            yield from (found[at % count][at // count] for at in range(len(turn)))


def _by_name(source: ImageSource) -> ImageSource:
    """A frame's name is enough to read it again, and far lighter to send."""
    if isinstance(source, VideoFrame) and not isinstance(source.picture, Exception):
        return source.name
    return source
