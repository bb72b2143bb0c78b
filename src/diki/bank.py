"""The user's object: a folder of tasks on one backbone."""

import logging
import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from pathlib import Path

from diki import parallel
from diki.backbone.checkpoint import Checkpoint
from diki.backbone.hardware import Hardware
from diki.backbone.model import Backbone
from diki.data.folders import each_image
from diki.data.images import ImageSource
from diki.data.labels import DEFAULT_TEMPLATE
from diki.data.manifests import describe
from diki.data.sources import Data, default_name, read_labelled, read_split
from diki.defaults import BACKBONE, METHOD, TOP
from diki.errors import DikiError, UsageError
from diki.evaluation import evaluate
from diki.learning.learn import learn_task
from diki.learning.progress import Progress, silent
from diki.learning.question import Question
from diki.learning.settings import Settings
from diki.learning.stream import answer_stream
from diki.learning.task import Task
from diki.prediction import prediction_of
from diki.results import Evaluation, Explanation, LearnReport, Prediction, TaskInfo
from diki.store.atomic import write_whole
from diki.store.folder import BackboneRecord, BankFolder
from diki.store.names import checked_name
from diki.store.shelf import Shelf
from diki.store.task_file import task_bytes

logger = logging.getLogger("diki")
PathLike = str | os.PathLike[str]
Images = ImageSource | Iterable[ImageSource]


class Bank:
    """Get one from `Bank.create` or `Bank.open`.

    Any number of threads may share it, and it sees what other processes learn or remove.
    """

    def __init__(self, folder: BankFolder, backbone: Backbone):
        self._folder = folder
        self._backbone = backbone
        self._record = BackboneRecord.of(backbone.checkpoint)
        self._shelf = Shelf(folder, self._record, backbone.preprocessing)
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
    ) -> "Bank":
        """Make an empty bank in a new or empty folder, on a hub id or a local model folder."""
        folder = BankFolder(path)
        if folder.exists():
            raise DikiError(f"{path} is already a bank. Use Bank.open.")
        bank = bank_at(folder, backbone, Hardware.choose(device, precision, batch_size))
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
    ) -> "Bank":
        hardware = Hardware.choose(device, precision, batch_size)
        folder = BankFolder(path)
        return cls(folder, _recorded_backbone(folder, hardware))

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

        `data` is a folder of class folders, a table, a Hugging Face dataset, or (image, label)
        pairs. Without `val`, a fifth of it is held out to measure the accuracy.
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
                self._backbone,
                train,
                held_out,
                settings,
                skip_unreadable=skip_unreadable,
                progress=progress,
            )
        content = task_bytes(outcome.task, self._record, self._backbone.preprocessing)
        parallel.once(lambda: self._folder.write(name, content, self._record, replace=replace))
        _log(outcome.warnings)
        return LearnReport(
            task=name,
            method=method,
            classes=list(outcome.task.lesson.classes),
            images=outcome.task.lesson.images,
            held_out=outcome.held_out,
            accuracy=outcome.accuracy,
            zero_shot_accuracy=outcome.zero_shot_accuracy,
            seconds=round(time.perf_counter() - started, 2),
            warnings=list(outcome.warnings),
        )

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
        answers = answer_stream(question, each_image(images))
        return (prediction_of(question, found, top) for found in answers)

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
            question, test, skip_unreadable=skip_unreadable, progress=progress
        )
        _log(evaluation.warnings)
        if report is not None:
            from diki.pages.evaluation import evaluation_page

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
        from diki.explanation import draw, explain  # matplotlib would slow every cold start

        _check_output(out, ".png")
        explanations = explain(self._ask(task, labels, template), each_image(images))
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
        tasks = self._shelf.all() if task is None else {task: self._shelf.one(task)}
        if not tasks and labels is None:
            raise DikiError(
                f"{self.path} has no tasks yet. Learn one, or give labels to pick from."
            )
        return self._remembered(tuple(tasks.items()), task is not None, asked, template)


def bank_at(folder: BankFolder, backbone: PathLike | None, hardware: Hardware) -> Bank:
    """The bank in `folder`, or else one that will appear there with its first task."""
    folder.check_vacant()
    if not folder.exists():
        model = Backbone.load(backbone or BACKBONE, hardware)
        _ = model.scale  # refuses a model that has no text tower
        return Bank(folder, model)
    record = folder.backbone()
    if backbone not in (None, record.id):
        other = Checkpoint.find(backbone)
        if other.fingerprint != record.fingerprint:
            raise DikiError(
                f"{folder.path} is a bank on {record.id}, and {backbone} has other weights. "
                "Leave --backbone out, or use another bank."
            )
    return Bank(folder, _recorded_backbone(folder, hardware))


def _recorded_backbone(folder: BankFolder, hardware: Hardware) -> Backbone:
    record = folder.backbone()
    remedy = f'or set "id" in {folder.path / "bank.json"} to a folder that holds the original.'
    try:
        checkpoint = Checkpoint.find(record.id, record.revision)
    except DikiError as error:
        raise DikiError(
            f"{error} This bank needs that very backbone: restore it, {remedy}"
        ) from error
    if checkpoint.fingerprint != record.fingerprint:
        raise DikiError(
            f"The weights of {record.id} have changed since {folder.path} was made. "
            f"Restore them, {remedy}"
        )
    return Backbone(checkpoint, hardware)


def _question(
    backbone: Backbone,
    tasks: tuple[tuple[str, Task], ...],
    named: bool,
    labels: tuple[str, ...] | None,
    template: str | None,
) -> Question:
    return Question(backbone, dict(tasks), named=named, labels=labels, template=template)


def _check_output(file: PathLike | None, *suffixes: str) -> None:
    """Before the work is done, and so that a slip cannot overwrite a table or a task."""
    if file is not None and Path(file).suffix.lower() not in suffixes:
        raise UsageError(f"Cannot write to {file}. Give a name that ends in {suffixes[0]}.")


def _log(warnings: Iterable[str]) -> None:
    for warning in warnings:
        logger.warning("%s", warning)
