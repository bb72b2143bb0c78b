"""The user's object: a folder of tasks on one backbone."""

import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from diki import parallel
from diki.backbone.cache import FeatureCache, RecentFeatures
from diki.backbone.encoder import Encoder, each_result
from diki.backbone.hardware import Hardware
from diki.backbone.model import Backbone
from diki.backbone.record import BackboneRecord
from diki.data.descriptions import describe
from diki.data.images import ImageSource, Preprocessing, decode_all, from_bgr
from diki.data.labelled import LabelledSet
from diki.data.labels import DEFAULT_TEMPLATE, label_key
from diki.data.reading import NO_COLUMN, ReadOptions
from diki.data.sources import Data, SplitReader, default_name, read_labelled
from diki.data.unlabelled import as_many, at_hand, each_frame, each_image
from diki.data.video import check_every
from diki.defaults import BACKBONE, METHOD, NEIGHBOURS, SUGGESTIONS, TOP
from diki.errors import DikiError, UsageError, listed, needs_extra
from diki.export.batch import Predictions, Runs
from diki.export.copy import write_copy
from diki.export.table import SUFFIXES, Job
from diki.model.acceptance import Acceptance, Promise
from diki.model.disagreement import disagreement
from diki.model.learn import learn_task
from diki.model.pictures import Pictures
from diki.model.predictions import (
    answer_runs,
    array_of,
    prediction_of,
    probabilities_of,
)
from diki.model.question import Question
from diki.model.retrain import BRANCH_CHOICES, Retraining, Revised
from diki.model.task import Task
from diki.model.training import Effort, Settings
from diki.model.update import Renaming, Update
from diki.reporting import Progress, Warnings, silent
from diki.results import (
    Evaluation,
    Explanation,
    ExportReport,
    LearnReport,
    Prediction,
    Suggestion,
    Suspect,
    TaskInfo,
    Version,
    recall_fields,
)
from diki.review.audit import audit, audit_page
from diki.review.compare import evaluate_against
from diki.review.evaluate import evaluate, evaluation_page, judge
from diki.review.suggest import suggest
from diki.store.atomic import check_writable, write_whole
from diki.store.backbones import backbone_for, recorded_backbone
from diki.store.contents import SUFFIX
from diki.store.folder import BankFolder, checked_name
from diki.store.lone import LoneFile, folder_or_file
from diki.store.task_file import StoredTask, TaskCache, read_stored, read_version
from diki.store.writer import Writer, Written

PathLike = str | os.PathLike[str]
Images = ImageSource | Iterable[ImageSource]


class Bank:
    """Get one from `Bank.create` or `Bank.open`.

    Any number of threads may share it, and it sees what other processes learn or remove.
    A pickle holds only its path and options, so each worker that gets one loads its own model.
    """

    def __init__(
        self,
        folder: BankFolder,
        backbone: Backbone,
        cache: PathLike | None = None,
        bgr: bool = False,
    ):
        self._bgr = bgr
        self._places = folder.path.absolute(), cache and Path(cache).expanduser().absolute()
        self._folder = folder
        self._backbone = backbone
        self._record = BackboneRecord.of(backbone.checkpoint)
        self._encoder = Encoder(backbone, FeatureCache(cache, backbone) if cache else None)
        self._writer = Writer(folder, backbone)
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
        bgr: bool = False,
    ) -> "Bank":
        """Make an empty bank in a new or empty folder, on a hub id or a local model folder."""
        folder = BankFolder(path)
        if folder.exists():
            raise DikiError(f"{path} is already a bank. Use Bank.open.")
        hardware = Hardware.choose(device, precision, batch_size)
        return bank_at(folder, backbone, hardware, cache, create=True, bgr=bgr)

    @classmethod
    def open(
        cls,
        path: PathLike,
        *,
        device: str | None = None,
        precision: str | None = None,
        batch_size: int | None = None,
        cache: PathLike | None = None,
        bgr: bool = False,
    ) -> "Bank":
        """Open a bank's folder or, only to answer, one task's file.

        With `cache`, a folder, features are kept there and not computed again.
        With `bgr`, every array that the bank is given has its colours in OpenCV's order.
        """
        hardware = Hardware.choose(device, precision, batch_size)
        folder = folder_or_file(path)
        return cls(folder, recorded_backbone(folder, hardware), cache, bgr)

    @property
    def path(self) -> Path:
        return self._folder.path

    @property
    def device(self) -> str:
        """The one in use, such as `cpu` or `cuda:0`."""
        return str(self._backbone.hardware.device)

    def __repr__(self) -> str:
        return f"<Bank {self.path} on {self._record.id}, {self._backbone.hardware}>"

    def __reduce__(self) -> tuple[Callable[[], "Bank"], tuple[()]]:
        (path, cache), (device, precision, batch_size) = self._places, self._backbone.hardware.asked
        options: dict[str, Any] = {
            "device": device,
            "precision": precision,
            "batch_size": batch_size,
        }
        return partial(Bank.open, path, cache=cache, bgr=self._bgr, **options), ()

    def tasks(self) -> list[TaskInfo]:
        return self._folder.describe()

    def remove(self, task: str) -> None:
        self._folder.remove(task)

    def history(self, task: str) -> list[Version]:
        """List the writes of a task whose versions are still kept, the latest first."""
        return self._folder.history(task).versions()

    def undo(self, task: str, *, to: str | None = None) -> Version:
        """Return a task to the version before the present one, or `to` any that is kept."""
        return self._folder.undo(task, to)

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
        size: int | None = None,
        learning_rate: float | None = None,
        images_per_step: int | None = None,
        seed: int = 0,
        good: str | bool | None = None,
        every: float | None = None,
        multi_label: bool = False,
        keep_pictures: bool = False,
        data_format: str | None = None,
        image_column: str | None = None,
        label_column: str | None = None,
        split_column: str | None = None,
        group_column: str | None = None,
        image_folder: PathLike | None = None,
        replace: bool = False,
        skip_unreadable: bool = False,
        progress: Progress = silent,
    ) -> LearnReport:
        """Learn one task and store it. Nothing is written unless all of it succeeds.

        `data` is a folder, a zip, a table, a DataFrame, a Hugging Face dataset, or (image, label)
        pairs. Without `val`, the accuracy is measured on images left out of it.
        With `multi_label`, an image has any number of tags, and the task answers only by name.
        With `keep_pictures`, the bank keeps a small copy of each, from which `train` can work.
        `good` names the class that frames are searched for defects against. A lone class is that,
        unless `good` is False. With `every`, videos give a frame every so many seconds.
        """
        started = time.perf_counter()
        settings = Settings.of(
            method,
            template=template,
            epochs=epochs,
            size=size,
            learning_rate=learning_rate,
            images_per_step=images_per_step,
            seed=seed,
            good=good,
        )
        if shots is not None and shots < 1:
            raise UsageError(f"The number of shots must be at least 1, not {shots}.")
        if task is None and (task := default_name(data)) is None:
            raise UsageError("This data has no name of its own. Name the task with task=.")
        name = checked_name(task)
        self._folder.check_free(name, replace=replace)
        parallel.once(self._folder.check_writable)
        said, columns = Warnings(), (image_column, label_column, split_column, group_column)
        options = ReadOptions(data_format, *columns, image_folder, every, multi_label)
        parts = SplitReader(data, self._reading(options, said, name))
        train = parts.first("train")
        if val is None:
            held_out = parts.get("val")
        else:
            options = self._reading(options.for_second_set(), said, name, train.classes)
            held_out = read_labelled(val, "val", "test", options=options)
        train = train if descriptions is None else describe(train, descriptions)
        train = train if shots is None else train.sample(shots, seed)

        pictures = Pictures(self._encoder, progress)
        with self._backbone.hardware.explaining_memory():
            fitted = learn_task(
                pictures, train, held_out, settings, skip_unreadable=skip_unreadable
            )
        written = self._writer.add(name, fitted, pictures, keep=keep_pictures, replace=replace)
        return self._report(name, written, said, started)

    def update(
        self,
        task: str,
        data: Data | None = None,
        *,
        rename: Mapping[str, str] | None = None,
        drop: str | Iterable[str] | None = None,
        forget: Images | None = None,
        descriptions: Mapping[str, str] | PathLike | None = None,
        absent_before: str | Iterable[str] | None = None,
        branch: str | None = None,
        good: str | bool | None = None,
        every: float | None = None,
        data_format: str | None = None,
        image_column: str | None = None,
        label_column: str | None = None,
        split_column: str | None = None,
        group_column: str | None = None,
        image_folder: PathLike | None = None,
        skip_unreadable: bool = False,
        progress: Progress = silent,
    ) -> LearnReport:
        """Teach a task more, without its old images. Nothing is written unless all succeeds.

        `data` adds images and classes, and an image that the task has takes its new label.
        `rename` maps old class names to new ones, and merges classes that end up with one name.
        `forget` takes images, the paths that they were learned under, or their ids. A branch that
        trained on one is trained again, unless `branch` says to "drop" or to "keep" it.
        `absent_before` names new tags that no earlier image shows.
        `good` names the class to search for defects against, or with False ends that search.
        """
        started = time.perf_counter()
        if branch not in (None, *BRANCH_CHOICES):
            raise UsageError(f"Unknown choice {branch!r} for the branch. Use drop or keep.")
        said, columns = Warnings(), (image_column, label_column, split_column, group_column)
        options = ReadOptions(data_format, *columns, image_folder, every)
        pictures = Pictures(self._encoder, progress)
        update = Update(
            pictures,
            self._more_for(task, data, options, said),
            renaming=Renaming(rename, drop),
            forget=() if forget is None else map(self._in_rgb, as_many(forget)),
            earlier=partial(self._writer.earlier_names, task),
            descriptions=descriptions,
            absent_before=[absent_before]
            if isinstance(absent_before, str)
            else absent_before or (),
            good=good,
            skip_unreadable=skip_unreadable,
        )
        retraining = Retraining(pictures, self._picture_folders(task), Effort())

        def change(stored: StoredTask, may_train: bool) -> Revised | None:
            updated = update.applied(stored.examples)
            images, disagreed, warnings = disagreement(stored.task, updated, pictures)
            updated = updated._replace(warnings=[*updated.warnings, *warnings])
            revised = retraining.after(updated, branch, may_train)
            return revised and revised._replace(compared=images, disagreed=disagreed)

        written = self._writer.revise(task, change, pictures, update.renamed)
        return self._report(task, written, said, started)

    def train(
        self,
        task: str,
        data: Data | None = None,
        *,
        epochs: int | None = None,
        size: int | None = None,
        learning_rate: float | None = None,
        images_per_step: int | None = None,
        data_format: str | None = None,
        image_column: str | None = None,
        label_column: str | None = None,
        split_column: str | None = None,
        image_folder: PathLike | None = None,
        progress: Progress = silent,
    ) -> LearnReport:
        """Train a task's branch anew on all its examples, as `learn` does.

        Their pictures are sought in `data`, whose labels play no part, in the bank, and where they
        were learned from. If any is missing, nothing changes.
        """
        started, effort = time.perf_counter(), Effort(epochs, size, learning_rate, images_per_step)
        said, columns = Warnings(), (image_column, label_column, split_column, NO_COLUMN)
        options = ReadOptions(data_format, *columns, image_folder)
        given = self._more_for(task, data, options, said)
        pictures = Pictures(self._encoder, progress)
        retraining = Retraining(pictures, self._picture_folders(task), effort, given)

        def change(stored: StoredTask, may_train: bool) -> Revised | None:
            return retraining.applied(stored.examples, may_train)

        written = self._writer.revise(task, change, pictures)
        return self._report(task, written, said, started)

    def predict(
        self,
        images: Images,
        *,
        task: str | None = None,
        labels: Sequence[str] | None = None,
        template: str | None = None,
        top: int | None = TOP,
        min_accuracy: float | None = None,
        max_miss: float | None = None,
        every: float | None = None,
        out: PathLike | None = None,
    ) -> list[Prediction]:
        """One prediction for each image, in order. A folder stands for the images below it.

        With no hint the bank picks the task and the label. `task` asks that task alone.
        `labels` may be taught, untaught or mixed, and `template` makes prompts of them.
        `top` labels are listed, or all for None.
        With `min_accuracy`, the answers marked `accepted` are right at least that often.
        With `max_miss`, at most that share of defective parts is `accepted` as good.
        A video gives a frame `every` so many seconds, by default 1.
        `out` is a CSV, JSON lines or Parquet file to write. Images that have their rows from an
        earlier run are passed over, and are not in the result.
        """
        promise, runs = Promise(min_accuracy, max_miss), [as_many(images)]
        return list(self._predictions(runs, task, labels, template, top, promise, every, out))

    def iter_predict(
        self,
        images: Images | Iterable[Images],
        *,
        task: str | None = None,
        labels: Sequence[str] | None = None,
        template: str | None = None,
        top: int | None = TOP,
        min_accuracy: float | None = None,
        max_miss: float | None = None,
        every: float | None = None,
        out: PathLike | None = None,
    ) -> Predictions:
        """`predict`, streamed in constant memory, from the tasks as they are at this call.

        A source with no length, such as a camera's generator, has each item answered before the
        next is asked for. Its items may be lists, folders or videos, and each of those is batched.
        """
        promise, runs = Promise(min_accuracy, max_miss), at_hand(images)
        return self._predictions(runs, task, labels, template, top, promise, every, out)

    def predict_proba(self, images: Images, *, task: str | None = None) -> np.ndarray:
        """One task's probabilities: a row an image, and a column for each of its classes in order.

        `task` may be left out if the bank has only one.
        """
        names = list(self._folder.files())
        if task is None and len(names) > 1:
            raise UsageError(f"Say whose classes you mean with task=, one of {listed(names)}.")
        question = self._ask(task or next(iter(names), None), None, None)
        return probabilities_of(self._encoder, question, self._each(images))

    def embed(self, images: Images) -> np.ndarray:
        """The frozen model's embeddings, a row of unit length an image. No task changes them."""
        encoder, backbone = self._encoder, self._backbone

        def work(pixels: Tensor, rows: list[int]) -> Tensor:
            return encoder.features(pixels).embedding.clone()

        ahead = backbone.hardware.batch_size
        decoded = decode_all(self._each(images), backbone.preprocessing, ahead=ahead)
        return array_of(
            each_result(work, enumerate(decoded), backbone.hardware), backbone.inference.features
        )

    def evaluate(
        self,
        data: Data,
        *,
        task: str | None = None,
        against: str | None = None,
        report: PathLike | None = None,
        every: float | None = None,
        data_format: str | None = None,
        image_column: str | None = None,
        label_column: str | None = None,
        split_column: str | None = None,
        group_column: str | None = None,
        image_folder: PathLike | None = None,
        skip_unreadable: bool = False,
        progress: Progress = silent,
    ) -> Evaluation:
        """Accuracy on a labelled set, or on its test part, beside the frozen model's.

        `report` names an HTML file to write, with the confusion matrix and the worst mistakes.
        `against` names an earlier version to compare with, image by image.
        """
        report = None if report is None else _output(report, ".html", ".htm")
        question = self._ask(task, None, None)
        earlier = None
        if against is not None:
            earlier = read_version(self._folder, question.tasks, against, self._backbone)
        said, columns = Warnings(), (image_column, label_column, split_column, group_column)
        options = ReadOptions(data_format, *columns, image_folder, every)
        test = self._test_set(data, question, options, said)
        ask = partial(judge, data=test, skip_unreadable=skip_unreadable, progress=progress)
        if earlier:
            judged, evaluation, verdicts = evaluate_against(
                ask, self._encoder, question, test, self._stored, earlier
            )
        else:
            judged = ask(self._encoder, question, stored=self._stored)
            evaluation, verdicts = evaluate(judged, test)
        evaluation = replace(evaluation, warnings=said.adding(evaluation.warnings))
        if report is not None:
            write_whole(report, evaluation_page(evaluation, verdicts, test, task, judged.view))
        return evaluation

    def audit(
        self, task: str, *, top: int | None = None, report: PathLike | None = None
    ) -> list[Suspect]:
        """The examples most likely mislabelled, the likeliest first. No image is needed.

        Without `top`, those that the other examples would label otherwise. `report` names an HTML
        file that shows each beside its nearest examples.
        """
        _check_top(top, "suspects")
        report = None if report is None else _output(report, ".html", ".htm")
        stored = self._stored(task)
        found, examples = stored.task, stored.with_features
        suspects = audit(found, examples, self._backbone, top)
        if report is not None:
            write_whole(report, audit_page(task, suspects, examples, found))
        return list(suspects.values())

    def suggest(
        self,
        task: str,
        images: Images,
        *,
        top: int | None = SUGGESTIONS,
        progress: Progress = silent,
    ) -> list[Suggestion]:
        """A varied batch of unlabelled images whose labels would teach the task most."""
        top = SUGGESTIONS if top is None else top
        _check_top(top, "suggestions")
        stored = self._stored(task)
        found, examples = stored.task, stored.with_features
        question = Question(self._backbone, {task: found}, named=True)
        pile: Iterable[ImageSource] = self._each(images)
        if isinstance(as_many(images), list | tuple):  # it has an end, which progress can show
            pile = list(pile)
        return suggest(self._encoder, question, examples, pile, top, progress)

    def explain(
        self,
        images: Images,
        *,
        task: str | None = None,
        labels: Sequence[str] | None = None,
        template: str | None = None,
        out: PathLike | None = None,
        neighbours: int = NEIGHBOURS,
        top: int | None = TOP,
    ) -> list[Explanation]:
        """Maps and nearest examples for up to 64 images, asked as in `predict`.

        `out` names a PNG to draw.
        """
        from diki.review.explain import draw, explain  # matplotlib would slow every cold start

        _check_top(top, "top labels")
        out = None if out is None else _output(out, ".png")
        question = self._ask(task, labels, template)
        given = self._each(images)
        found = explain(self._encoder, question, given, self._stored, neighbours, top)
        if out is not None:
            write_whole(out, draw(found, question))
        return found

    def export(
        self,
        task: str,
        file: PathLike,
        *,
        int8: bool = False,
        check: Data | None = None,
        min_accuracy: float | None = None,
        max_miss: float | None = None,
        data_format: str | None = None,
        image_column: str | None = None,
        label_column: str | None = None,
        split_column: str | None = None,
        group_column: str | None = None,
        image_folder: PathLike | None = None,
        skip_unreadable: bool = False,
        progress: Progress = silent,
    ) -> ExportReport:
        """Write one file that answers as `predict` does for that task.

        A .safetensors file is a copy for sharing, without the examples.
        An .onnx file needs no torch, and is written only if it agrees with the bank on some drawn
        images. `check` is a labelled set on which to compare the two as well. With either level of
        `predict`, the model also gives `accepted`.
        """
        file = _output(file, ".onnx", SUFFIX)
        question, promise = self._ask(task, None, None), Promise(min_accuracy, max_miss)
        if file.suffix.lower() == SUFFIX:
            if int8 or check is not None or promise:
                raise UsageError(
                    "A copy for sharing answers exactly as the task does, and takes its levels "
                    "when it is asked. Leave out --int8, --check, --min-accuracy and --max-miss."
                )
            return write_copy(task, question.tasks[task], self._backbone, file)
        promise.check(question)
        check_writable(file)
        with needs_extra("export"):
            import onnxscript  # noqa: F401 (torch exports through it)

            from diki.export.export import export
        said, columns = Warnings(), (image_column, label_column, split_column, group_column)
        options = ReadOptions(data_format, *columns, image_folder)
        report = export(
            self._encoder,
            question,
            file,
            self._stored,
            int8=int8,
            promise=promise,
            data=None if check is None else self._test_set(check, question, options, said),
            skip_unreadable=skip_unreadable,
            progress=progress,
        )
        return replace(report, warnings=said.adding(report.warnings))

    def _predictions(
        self,
        runs: Runs,
        task: str | None,
        labels: Sequence[str] | None,
        template: str | None,
        top: int | None,
        promise: Promise,
        every: float | None,
        out: PathLike | None,
    ) -> Predictions:
        question = self._ask(task, labels, template)
        _check_top(top, "top labels")
        check_every(every)
        acceptance = Acceptance(question, promise) if promise else None

        def predict(runs: Runs, warn: Callable[[str], None]) -> Iterator[Prediction]:
            answers = answer_runs(self._encoder, question, runs, warn)
            return (prediction_of(question, *each, top, acceptance) for each in answers)

        asked = task, labels and [*labels], template, promise, every and float(every)
        frames = (map(self._in_rgb, each_frame(run, every)) for run in runs)
        file = None if out is None else _output(out, *SUFFIXES)
        return Predictions(predict, frames, Job(question, top, bool(promise), asked), file)

    def _stored(self, task: str) -> StoredTask:
        return read_stored(self._folder.file(task), self._backbone)

    def _picture_folders(self, task: str) -> list[Path]:
        kept = self._folder.kept(task)
        return [kept, self._folder.pictures / kept.name]

    def _more_for(
        self, task: str, data: Data | None, options: ReadOptions, said: Warnings
    ) -> LabelledSet | None:
        """Read a labelled set that goes with a stored task, once it is clear that it can change."""
        classes = self._tasks.one(task).classes
        self._folder.check_writable()
        options = replace(options, multi_label=classes.multi_label)
        options = self._reading(options, said, task, classes.names)
        return None if data is None else read_labelled(data, "train", options=options)

    def _reading(
        self, options: ReadOptions, said: Warnings, task: str | None, taught: Iterable[str] = ()
    ) -> ReadOptions:
        keys = frozenset(map(label_key, taught))
        return replace(options, taught=keys, task=task, bgr=self._bgr, warn=said.add)

    def _report(self, name: str, written: Written, said: Warnings, started: float) -> LearnReport:
        task, accuracy = written.task, written.accuracy
        report = LearnReport(
            task=name,
            method=task.method,
            classes=list(task.classes.names),
            images=task.images,
            held_out=0,
            accuracy=None,
            zero_shot_accuracy=None,
            seconds=round(time.perf_counter() - started, 2),
            device=self.device,
            warnings=said.adding(written.warnings),
            changes=written.changes,
            training=written.training,
            good=task.good_name if task.inspection else None,
            version=task.version,
            **written.facts,
        )
        if accuracy is None:
            return report
        return replace(
            report,
            held_out=accuracy.images,
            accuracy=accuracy.learned,
            zero_shot_accuracy=accuracy.zero_shot,
            accuracy_interval=accuracy.interval,
            groups=accuracy.groups,
            without_branch=accuracy.without_branch,
            tags=accuracy.tags,
            frozen_accuracy=accuracy.frozen,
            **recall_fields(accuracy.recalls),
        )

    def _each(self, images: Images) -> Iterator[ImageSource]:
        return map(self._in_rgb, each_image(images))

    def _in_rgb(self, image: ImageSource) -> ImageSource:
        return from_bgr(image) if self._bgr else image

    def _test_set(
        self, data: Data, question: Question, options: ReadOptions, said: Warnings
    ) -> LabelledSet:
        task = next(iter(question.tasks)) if question.named else None
        options = replace(options, multi_label=question.multi_label)
        options = self._reading(options, said, task, question.labels)
        return read_labelled(data, "test", "val", options=options)

    def _ask(
        self, task: str | None, labels: Sequence[str] | None, template: str | None
    ) -> Question:
        if task is not None and labels is not None:
            raise UsageError("Give either a task or labels, not both.")
        if template is not None and labels is None:
            raise UsageError("A template makes prompts of labels. Give labels with it.")
        if labels is not None and not self._backbone.has_text:
            raise UsageError(
                f"This bank's backbone, {self._record.id}, reads no text, so it has no zero-shot "
                "and takes no labels. Leave --label out, or use a bank on SigLIP or CLIP."
            )
        asked = None if labels is None else tuple(labels)
        if isinstance(labels, str) or asked == ():
            raise UsageError("Give the labels as a list of at least one, like ['cat', 'dog'].")
        if isinstance(self._folder, LoneFile) and task is None and labels is None:
            ((name, own),) = self._tasks.all().items()
            task = name if own.classes.multi_label else None
        tasks = self._tasks.all() if task is None else {task: self._tasks.one(task)}
        tagging = [name for name, each in tasks.items() if each.classes.multi_label and not task]
        tasks = {name: each for name, each in tasks.items() if name not in tagging}
        if tagging and not tasks and labels is None:
            raise UsageError(
                f"A multi-label task answers only when it is named. Give --task {listed(tagging)}."
            )
        if not tasks and labels is None:
            otherwise = ", or give labels to pick from" if self._backbone.has_text else ""
            raise DikiError(f"{self.path} has no tasks yet. Learn one{otherwise}.")
        return self._remembered(tuple(tasks.items()), task is not None, asked, template)


def bank_at(
    folder: BankFolder,
    backbone: PathLike | None,
    hardware: Hardware,
    cache: PathLike | None = None,
    *,
    create: bool = False,
    bgr: bool = False,
) -> Bank:
    """The bank in `folder`, or else one that will appear there: now, or with its first task."""
    bank = Bank(folder, backbone_for(folder, backbone, hardware), cache, bgr)
    # A cache in the folder would be taken for someone else's files.
    if create or (
        cache and Path(cache).expanduser().resolve().is_relative_to(folder.path.resolve())
    ):
        folder.create(bank._record)
    return bank


def views_of(bank: Bank, task: str | None, labels: Sequence[str] | None) -> Sequence[Preprocessing]:
    """The ways in which an image is read for such a question, as the tasks are now."""
    return bank._ask(task, labels, None).views


def backbone_of(bank: Bank) -> Backbone:
    return bank._backbone


def remember_recent(bank: Bank) -> Encoder:
    """Make the bank remember the features of the last few images that it was asked about."""
    bank._encoder = Encoder(bank._backbone, RecentFeatures())
    return bank._encoder


def _question(
    backbone: Backbone,
    tasks: tuple[tuple[str, Task], ...],
    named: bool,
    labels: tuple[str, ...] | None,
    template: str | None,
) -> Question:
    return Question(backbone, dict(tasks), named=named, labels=labels, template=template)


def _check_top(top: int | None, what: str) -> None:
    if top is not None and not (isinstance(top, Integral) and top >= 1):
        raise UsageError(f"The number of {what} must be whole and at least 1, not {top!r}.")


def _output(file: PathLike, *suffixes: str) -> Path:
    """Check an output's name before the work, so that a slip cannot overwrite a table or a task."""
    if Path(file).suffix.lower() not in suffixes:
        raise UsageError(
            f"Cannot write to {file}. Give a name that ends in {' or '.join(suffixes)}."
        )
    return Path(file).expanduser()
