"""Requests that ask the same question share a pass through the model."""

import asyncio
from concurrent.futures import Executor
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

from diki.bank import Bank
from diki.data.images import Decoded
from diki.results import Prediction
from diki.serve.metrics import Metrics

_IMAGES_PER_TURN = 128  # so that one busy question cannot keep the others waiting


class Hint(NamedTuple):
    task: str | None
    labels: tuple[str, ...] | None
    template: str | None
    top: int
    min_accuracy: float | None
    max_miss: float | None = None


@dataclass(eq=False)
class _Job:
    hint: Hint
    images: list[Decoded]
    result: asyncio.Future[list[Prediction]]


class Batcher:
    """A batcher never waits to fill a batch: it takes whatever gathered during the last one."""

    def __init__(self, bank: Bank, model_thread: Executor, metrics: Metrics):
        self._bank, self._metrics = bank, metrics
        self._model_thread = model_thread
        self._jobs: list[_Job] = []
        self._worker: asyncio.Task[None] | None = None

    async def predict(self, hint: Hint, images: list[Decoded]) -> list[Prediction]:
        job = _Job(hint, images, asyncio.get_running_loop().create_future())
        self._jobs.append(job)
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._work())
        return await job.result

    async def _work(self) -> None:
        loop = asyncio.get_running_loop()
        while self._jobs:
            batch = self._next_batch()
            try:
                found = iter(await loop.run_in_executor(self._model_thread, self._run, batch))
            except Exception as error:  # each request reports it
                for job in batch:
                    if not job.result.cancelled():
                        job.result.set_exception(error)
                continue
            for job in batch:
                own = list(islice(found, len(job.images)))
                if not job.result.cancelled():
                    job.result.set_result(own)

    def _next_batch(self) -> list[_Job]:
        batch: list[_Job] = []
        for job in self._jobs:
            room = sum(len(taken.images) for taken in batch) < _IMAGES_PER_TURN
            if room and job.hint == self._jobs[0].hint:
                batch.append(job)
        self._jobs = [job for job in self._jobs if job not in batch]
        return batch

    def _run(self, batch: list[_Job]) -> list[Prediction]:
        images: list[Any] = [image for job in batch for image in job.images]
        stream = self._bank.iter_predict(images, **batch[0].hint._asdict())
        found = list(stream)
        self._metrics.add(stream.tally, gave_labels=batch[0].hint.labels is not None)
        return found
