"""A protocol's tasks, read and cut to size, with everything that is amiss found at once."""

import random
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from diki.bench.datasets.catalogue import CATALOGUE
from diki.bench.datasets.hub import read_hub
from diki.bench.datasets.mtil import read_mtil, where_to_get
from diki.bench.datasets.splits import Splits, with_validation
from diki.bench.protocol import Protocol, TaskSpec
from diki.data.labelled import LabelledSet
from diki.data.labels import DEFAULT_TEMPLATE, label_key
from diki.data.sources import SplitReader, read_labelled
from diki.errors import DikiError, UsageError


@dataclass(frozen=True)
class TaskData:
    name: str
    template: str
    train: LabelledSet
    val: LabelledSet | None
    test: LabelledSet
    differences: tuple[str, ...]  # from the published splits


def data_root(protocol: Protocol, root: Path) -> Path:
    return root / protocol.folder if (root / protocol.folder).is_dir() else root


def survey(protocol: Protocol, root: Path) -> tuple[list[TaskData], list[str]]:
    """The tasks that can be read, and a message for each that cannot."""
    tasks, problems = [], []
    for spec in protocol.tasks:
        try:
            task = _read(spec, protocol, data_root(protocol, root))
        except UsageError:
            raise
        except DikiError as error:
            problems.append(f"{spec.name}: {error}")
            continue
        if missing := _missing_images(task):
            source = where_to_get(spec.dataset) if spec.dataset else "Restore them."
            problems.append(
                f"{spec.name}: {len(missing):,} listed images are missing, such as {missing[0]}. "
                f"{source}" + "".join(f" Also, {note}." for note in task.differences)
            )
        else:
            tasks += _in_parts(task, protocol) if protocol.parts else [task]
    return tasks if protocol.share_classes else _kept_apart(tasks), problems


def load_tasks(protocol: Protocol, root: Path, *, validate: bool = False) -> list[TaskData]:
    tasks, problems = survey(protocol, root)
    if problems:
        raise DikiError("\n  ".join([f"The data of {protocol.name} is incomplete:", *problems]))
    return [_on_validation(task, protocol.split_seed) for task in tasks] if validate else tasks


def _kept_apart(tasks: list[TaskData]) -> list[TaskData]:
    """A name that an earlier task has becomes `NAME (TASK)`, and its prompt stays as it was."""
    taken: set[str] = set()
    apart = []
    for task in tasks:
        names = task.train.classes
        new = tuple(f"{name} ({task.name})" if label_key(name) in taken else name for name in names)
        words = dict(zip(map(label_key, new), map(task.train.description, names), strict=True))
        taken.update(words)
        rename = partial(replace, classes=new, descriptions=words)
        val = rename(task.val) if task.val else None
        apart.append(replace(task, train=rename(task.train), val=val, test=rename(task.test)))
    return apart


def _on_validation(task: TaskData, seed: int) -> TaskData:
    """The validation images, or else a fifth of the training images, take the test's place."""
    if task.val:
        return replace(task, val=None, test=task.val)
    train, val, _ = with_validation(task.train, task.test, seed)
    if not val:
        raise DikiError(f"{task.name} has too few images to validate on. Raise its shots.")
    return replace(task, train=train, test=val)


def _read(spec: TaskSpec, protocol: Protocol, root: Path) -> TaskData:
    known = CATALOGUE.get(spec.dataset or spec.name)
    differences = ["it is not read from CoOp's files"] if known else []
    if spec.dataset:
        splits, differences = read_mtil(spec.dataset, root, protocol.split_seed)
    elif spec.hub:
        splits = read_hub(spec.hub, spec, root, protocol.split_seed)
    else:
        splits = _read_labelled(spec, root)
    classes = splits.train.classes[: protocol.classes]
    renamed = tuple(spec.names.replace("{}", spec.rename.get(name, name)) for name in classes)

    def cut(data: LabelledSet, shots: int | None) -> LabelledSet:
        data = replace(data.with_classes(classes), classes=renamed)
        return data.sample(shots, protocol.split_seed) if shots else data

    train, test = cut(splits.train, protocol.shots), cut(splits.test, protocol.test_shots)
    if len(classes) < 2 or train.empty_classes or not len(test):
        raise DikiError(
            f"{train.source} needs two classes or more, each with training images, and test "
            "images under the same class names. Add them."
        )
    val = cut(splits.val, protocol.val_shots) if splits.val else None
    template = protocol.template or spec.template or (known.template if known else DEFAULT_TEMPLATE)
    return TaskData(spec.name, template, train, val, test, tuple(differences))


def _read_labelled(spec: TaskSpec, root: Path) -> Splits:
    whole = root / (spec.data or spec.train or "")
    parts = SplitReader(whole)
    train = parts.first("train")
    val = read_labelled(root / spec.val, "val") if spec.val else parts.get("val")
    test = read_labelled(root / spec.test, "test") if spec.test else parts.get("test")
    if test is None:
        raise DikiError(f"{whole} has no test part. Add test/, or give the task a `test` path.")
    return Splits(train, val, test)


def _missing_images(task: TaskData) -> list[Path]:
    parts = [part for part in (task.train, task.val, task.test) if part]
    listed = (image for part in parts if isinstance(part.images[0], Path) for image in part.images)
    return [image for image in listed if isinstance(image, Path) and not image.is_file()]


def _in_parts(task: TaskData, protocol: Protocol) -> list[TaskData]:
    """Class-incremental learning: the classes, shuffled, dealt into tasks of equal size."""
    classes = random.Random(protocol.split_seed).sample(task.train.classes, len(task.train.classes))
    count = protocol.parts or 1
    if len(classes) < 2 * count:
        raise UsageError(f"{len(classes)} classes do not make {count} tasks. Lower `parts`.")
    return [
        replace(
            task,
            name=f"{task.name}-{part + 1}",
            train=task.train.with_classes(classes[part::count]),
            val=task.val.with_classes(classes[part::count]) if task.val else None,
            test=task.test.with_classes(classes[part::count]),
        )
        for part in range(count)
    ]
