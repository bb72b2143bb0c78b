"""The user's object: a folder of tasks on one backbone."""

import logging
import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from pathlib import Path

import numpy as np
from torch import Tensor

from diki import parallel
from diki.answer.question import Question
from diki.answer.stream import answer_stream, prediction_of
from diki.backbone.hardware import Hardware
from diki.backbone.model import Backbone
from diki.data.batches import Decoded, decode_all
from diki.data.folders import each_image
from diki.data.images import ImageSource
from diki.data.labels import DEFAULT_TEMPLATE
from diki.data.manifests import describe
from diki.data.sources import Data, default_name, read_labelled, read_split
from diki.defaults import BACKBONE, METHOD, TOP
from diki.encode.batching import each_result
from diki.encode.cache import FeatureCache
from diki.encode.encoder import Encoder
from diki.errors import DikiError, UnreadableImageError, UsageError, listed
from diki.fit.derive import derive
from diki.fit.learn import learn_task
from diki.fit.outcome import Outcome
from diki.fit.relabelling import Relabelling
from diki.fit.settings import Settings
from diki.fit.update import Update
from diki.progress import Progress, silent
from diki.results import Changes, Evaluation, Explanation, LearnReport, Prediction, TaskInfo
from diki.review.evaluation import evaluate
from diki.store.atomic import write_whole
from diki.store.backbones import backbone_for, recorded_backbone
from diki.store.folder import BackboneRecord, BankFolder
from diki.store.names import checked_name
from diki.store.reading import read_examples
from diki.store.task_cache import TaskCache
from diki.store.writing import task_bytes
from diki.task.base import Task

logger = logging.getLogger("diki")
PathLike = str | os.PathLike[str]
Images = ImageSource | Iterable[ImageSource]


class Bank:
    """Get one from `Bank.create` or `Bank.open`.

    Any number of threads may share it, and it sees what other processes learn or remove.
    """

    def __init__(self, folder: BankFolder, backbone: Backbone, cache: PathLike | None = None):
        self._folder = folder
        self._backbone = backbone
        self._record = BackboneRecord.of(backbone.checkpoint)
        self._encoder = Encoder(backbone, FeatureCache(cache, backbone) if cache else None)
        self._tasks = TaskCache(folder, backbone)
        self._remembered = lru_cache(maxsize=8)(partial(_question, backbone))

    @classmethod
    def create(
        cls,
        path: PathLike,
        *,
        backbone: PathLike = BACKBONE,
        device: str | None = None,
        precision: str | None = None,
        batch_size: int | None = None,
        cache: PathLike | None = None,
    ) -> "Bank":
        """Make an empty bank in a new or empty folder, on a hub id or a local model folder."""
        folder = BankFolder(path)
        if folder.exists():
            raise DikiError(f"{path} is already a bank. Use Bank.open.")
        bank = bank_at(folder, backbone, Hardware.choose(device, precision, batch_size), cache)
        folder.create(bank._record)
        return bank

    @classmethod
    def open(
        cls,
        path: PathLike,
        *,
        device: str | None = None,
        precision: str | None = None,
        batch_size: int | None = None,
        cache: PathLike | None = None,
    ) -> "Bank":
        """With `cache`, a folder, features are kept there and not computed again."""
        hardware = Hardware.choose(device, precision, batch_size)
        folder = BankFolder(path)
        return cls(folder, recorded_backbone(folder, hardware), cache)

    @property
    def path(self) -> Path:
        return self._folder.path

    def __repr__(self) -> str:
        return f"<Bank {self.path} on {self._record.id}>"

    def tasks(self) -> list[TaskInfo]:
        return self._folder.describe()

    def remove(self, task: str) -> None:
        self._folder.remove(task)

    def learn(
        self,
        data: Data,
        *,
        task: str | None = None,
        val: Data | None = None,
        method: str = METHOD,
        template: str = DEFAULT_TEMPLATE,
        descriptions: Mapping[str, str] | PathLike | None = None,
        shots: int | None = None,
        epochs: int | None = None,
        learning_rate: float | None = None,
        images_per_step: int | None = None,
        seed: int = 0,
        replace: bool = False,
        skip_unreadable: bool = False,
        progress: Progress = silent,
    ) -> LearnReport:
        """Learn one task and store it. Nothing is written unless all of it succeeds.

        `data` is a folder of class folders, a table, a DataFrame, a Hugging Face dataset, or
        (image, label) pairs. Without `val`, the accuracy is measured on images left out of it.
        """
        started = time.perf_counter()
        settings = Settings.of(
            method,
            template=template,
            epochs=epochs,
            learning_rate=learning_rate,
            images_per_step=images_per_step,
            seed=seed,
        )
        if shots is not None and shots < 1:
            raise UsageError(f"The number of shots must be at least 1, not {shots}.")
        if task is None and (task := default_name(data)) is None:
            raise UsageError("This data has no name of its own. Name the task with task=.")
        name = checked_name(task)
        self._folder.check_free(name, replace=replace)
        train = read_labelled(data, "train")
        held_out = read_split(data, "val") if val is None else read_labelled(val, "val", "test")
        train = train if descriptions is None else describe(train, descriptions)
        train = train if shots is None else train.sample(shots, seed)

        with self._backbone.hardware.explaining_memory():
            outcome = learn_task(
                self._encoder,
                train,
                held_out,
                settings,
                skip_unreadable=skip_unreadable,
                progress=progress,
            )
        content = task_bytes(outcome.task, outcome.examples, self._backbone)
        parallel.once(lambda: self._folder.write(name, content, self._record, replace=replace))
        return _report(name, outcome, outcome.warnings, started)

    def update(
        self,
        task: str,
        data: Data | None = None,
        *,
        rename: Mapping[str, str] | None = None,
        drop: str | Iterable[str] | None = None,
        forget: Images | None = None,
        descriptions: Mapping[str, str] | PathLike | None = None,
        skip_unreadable: bool = False,
        progress: Progress = silent,
    ) -> LearnReport:
        """Teach a task more, without its old images. Nothing is written unless all succeeds.

        `data` adds images and classes, and an image that the task has takes its new label.
        `rename` maps old class names to new ones, and merges classes that end up with one name.
        `forget` takes images, the paths that they were learned under, or their ids.
        """
        started = time.perf_counter()
        examples, _ = read_examples(self._folder.file(task), self._backbone)
        update = Update(
            self._encoder,
            None if data is None else read_labelled(data, "train"),
            relabelling=Relabelling(rename or {}, drop),
            forget=() if forget is None else forget,
            descriptions=descriptions,
            skip_unreadable=skip_unreadable,
            progress=progress,
        )
        update.applied(examples)  # the slow part, which keeps no other writer waiting
        with self._folder.locked():
            file = self._folder.file(task)
            examples, losses = read_examples(file, self._backbone)
            examples, changes, warnings = update.applied(examples)
            with self._backbone.hardware.explaining_memory():
                outcome = derive(examples, self._backbone)
            self._folder.rewrite(file, task_bytes(outcome.task, outcome.examples, self._backbone))
        return _report(task, outcome, [*losses, *warnings, *outcome.warnings], started, changes)

    def predict(
        self,
        images: Images,
        *,
        task: str | None = None,
        labels: Sequence[str] | None = None,
        template: str | None = None,
        top: int = TOP,
    ) -> list[Prediction]:
        """One prediction for each image, in order. A folder stands for the images below it.

        With no hint the bank picks the task and the label. `task` asks that task alone.
        `labels` may be taught, untaught or mixed, and `template` makes prompts of them.
        """
        return list(self.iter_predict(images, task=task, labels=labels, template=template, top=top))

    def iter_predict(
        self,
        images: Images,
        *,
        task: str | None = None,
        labels: Sequence[str] | None = None,
        template: str | None = None,
        top: int = TOP,
    ) -> Iterator[Prediction]:
        """`predict`, streamed in constant memory, from the tasks as they are at this call."""
        if top < 1:
            raise UsageError(f"The number of top labels must be at least 1, not {top}.")
        question = self._ask(task, labels, template)
        answers = answer_stream(self._encoder, question, each_image(images))
        return (prediction_of(question, image, found, top) for image, found in answers)

    def predict_proba(self, images: Images, *, task: str | None = None) -> np.ndarray:
        """One task's probabilities: a row an image, and a column for each of its classes in order.

        `task` may be left out if the bank has only one.
        """
        names = list(self._folder.files())
        if task is None and len(names) > 1:
            raise UsageError(f"Say whose classes you mean with task=, one of {listed(names)}.")
        question = self._ask(task or next(iter(names), None), None, None)
        answers = answer_stream(self._encoder, question, each_image(images))
        rows = ((image, found.probabilities if found else None) for image, found in answers)
        return _array(rows, len(question.labels))

    def embed(self, images: Images) -> np.ndarray:
        """The frozen model's embeddings, a row of unit length an image. No task changes them."""
        encoder, backbone = self._encoder, self._backbone

        def work(pixels: Tensor, rows: list[int]) -> Tensor:
            return encoder.named(encoder.frozen(pixels)).embedding.clone()

        ahead = backbone.hardware.batch_size
        decoded = decode_all(each_image(images), backbone.preprocessing, ahead=ahead)
        return _array(
            each_result(work, enumerate(decoded), backbone.hardware), backbone.image.features
        )

    def evaluate(
        self,
        data: Data,
        *,
        task: str | None = None,
        report: PathLike | None = None,
        skip_unreadable: bool = False,
        progress: Progress = silent,
    ) -> Evaluation:
        """Accuracy on a labelled set, or on its test part, beside the frozen model's.

        `report` names an HTML file to write, with the confusion matrix and the worst mistakes.
        """
        _check_output(report, ".html", ".htm")
        question = self._ask(task, None, None)
        test = read_labelled(data, "test", "val")
        evaluation, verdicts = evaluate(
            self._encoder, question, test, skip_unreadable=skip_unreadable, progress=progress
        )
        _log(evaluation.warnings)
        if report is not None:
            from diki.review.evaluation_page import evaluation_page

            write_whole(Path(report), evaluation_page(evaluation, verdicts, test, task))
        return evaluation

    def explain(
        self,
        images: Images,
        *,
        task: str | None = None,
        labels: Sequence[str] | None = None,
        template: str | None = None,
        out: PathLike | None = None,
    ) -> list[Explanation]:
        """Attention maps for up to 64 images, asked as in `predict`. `out` names a PNG to draw."""
        from diki.review.explanation import draw, explain  # matplotlib would slow every cold start

        _check_output(out, ".png")
        explanations = explain(self._encoder, self._ask(task, labels, template), each_image(images))
        if out is not None:
            write_whole(Path(out), draw(explanations))
        return explanations

    def _ask(
        self, task: str | None, labels: Sequence[str] | None, template: str | None
    ) -> Question:
        if task is not None and labels is not None:
            raise UsageError("Give either a task or labels, not both.")
        if template is not None and labels is None:
            raise UsageError("A template makes prompts of labels. Give labels with it.")
        asked = None if labels is None else tuple(labels)
        if isinstance(labels, str) or asked == ():
            raise UsageError("Give the labels as a list of at least one, like ['cat', 'dog'].")
        tasks = self._tasks.all() if task is None else {task: self._tasks.one(task)}
        if not tasks and labels is None:
            raise DikiError(
                f"{self.path} has no tasks yet. Learn one, or give labels to pick from."
            )
        return self._remembered(tuple(tasks.items()), task is not None, asked, template)


def bank_at(
    folder: BankFolder, backbone: PathLike | None, hardware: Hardware, cache: PathLike | None = None
) -> Bank:
    """The bank in `folder`, or else one that will appear there with its first task."""
    bank = Bank(folder, backbone_for(folder, backbone, hardware), cache)
    if cache and Path(cache).expanduser().resolve().is_relative_to(folder.path.resolve()):
        folder.create(bank._record)  # or the cache would be taken for someone else's files
    return bank


def _question(
    backbone: Backbone,
    tasks: tuple[tuple[str, Task], ...],
    named: bool,
    labels: tuple[str, ...] | None,
    template: str | None,
) -> Question:
    return Question(backbone, dict(tasks), named=named, labels=labels, template=template)


def _report(
    name: str, outcome: Outcome, warnings: list[str], started: float, changes: Changes | None = None
) -> LearnReport:
    _log(warnings)
    held_out, accuracy, zero_shot_accuracy = outcome.accuracy or (0, None, None)
    return LearnReport(
        task=name,
        method=outcome.task.method,
        classes=list(outcome.task.classes.names),
        images=outcome.task.images,
        held_out=held_out,
        accuracy=accuracy,
        zero_shot_accuracy=zero_shot_accuracy,
        seconds=round(time.perf_counter() - started, 2),
        warnings=warnings,
        changes=changes,
    )


def _array(rows: Iterable[tuple[Decoded, Tensor | None]], width: int) -> np.ndarray:
    """An array has no place for an error, so an unreadable image raises one."""
    found = []
    for row, (image, values) in enumerate(rows):
        if values is None:
            raise UnreadableImageError(f"Cannot read {image.problem(row, 'those given')}.")
        found.append(values.numpy())
    return np.array(found, dtype=np.float32).reshape(-1, width)


def _check_output(file: PathLike | None, *suffixes: str) -> None:
    """Before the work is done, and so that a slip cannot overwrite a table or a task."""
    if file is not None and Path(file).suffix.lower() not in suffixes:
        raise UsageError(f"Cannot write to {file}. Give a name that ends in {suffixes[0]}.")


def _log(warnings: Iterable[str]) -> None:
    for warning in warnings:
        logger.warning("%s", warning)
