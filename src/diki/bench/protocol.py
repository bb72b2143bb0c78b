"""A protocol fixes the data, their order and each method's schedule. It is a TOML file."""

import tomllib
from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import Path
from typing import Any, Literal

from diki.bench.records import filled
from diki.data.labels import check_template
from diki.data.tables import read_text
from diki.errors import UsageError
from diki.store.folder import checked_name

_BUILT_IN = Path(str(files("diki.bench") / "protocols"))


@dataclass(frozen=True)
class TaskSpec:
    """One of `dataset`, `data`, `train` with `test`, or `hub` says where the images are."""

    name: str
    dataset: str | None = None  # one of the 11 MTIL datasets, in CoOp's layout
    data: str | None = None  # a labelled set that is split into train and test
    train: str | None = None
    val: str | None = None
    test: str | None = None
    hub: str | None = None  # a Hugging Face dataset, by id or local path
    image_column: str | None = None
    label_column: str | None = None
    template: str | None = None
    rename: dict[str, str] = field(default_factory=dict)
    names: str = "{}"  # how each class's name is written, after `rename`

    def __post_init__(self) -> None:
        sources = [self.dataset, self.data, self.train, self.hub]
        if sum(source is not None for source in sources) != 1 or (self.train and not self.test):
            raise UsageError(
                f"The task {self.name!r} needs exactly one of: dataset; data; train with test; hub."
            )
        check_template(self.names)
        if self.template is not None:
            check_template(self.template)


@dataclass(frozen=True)
class Protocol:
    name: str
    tasks: list[TaskSpec]
    about: str = ""
    backbone: str = "openai/clip-vit-base-patch16"
    folder: str = ""  # if the data's root has a folder of this name, the paths start there
    template: str | None = None  # for every task, in place of its own
    # Which labels a test image competes among: its task's, every task's, or those taught so far.
    candidates: Literal["own", "all", "seen"] = "own"
    share_classes: bool = True  # or else equal names in two tasks stay two classes
    classes: int | None = None  # only the first so many of each task
    shots: int | None = None
    val_shots: int | None = None
    test_shots: int | None = None
    parts: int | None = None  # each task's classes are dealt into so many tasks
    split_seed: int = 42
    settings: dict[str, dict[str, Any]] = field(default_factory=dict)  # by family or method

    def __post_init__(self) -> None:
        checked_name(self.name)  # it names a folder
        names = [task.name for task in self.tasks]
        if not names or len(set(names)) < len(names):
            raise UsageError(f"{self.name} needs [[tasks]], each with a name of its own.")
        if self.template is not None:
            check_template(self.template)


def built_in_protocols() -> list[str]:
    return sorted(file.stem for file in _BUILT_IN.glob("*.toml"))


def load_protocol(name: str) -> Protocol:
    """A built-in protocol's name, or the path of a TOML file."""
    table = _read(name)
    specs = [filled(TaskSpec, task, f"A task of {name}") for task in table.pop("tasks", [])]
    return filled(Protocol, table | {"tasks": specs}, f"The protocol {name}")


def _read(name: str) -> dict[str, Any]:
    file = _BUILT_IN / f"{name}.toml" if name in built_in_protocols() else Path(name)
    if not file.is_file():
        raise UsageError(
            f"There is no protocol {name!r}. Give a TOML file, or one of: "
            f"{', '.join(built_in_protocols())}."
        )
    try:
        table = tomllib.loads(read_text(file))
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{file} is not valid TOML ({error}). Correct it.") from error
    parent = table.pop("extends", None)
    if parent is not None and parent not in built_in_protocols():
        raise UsageError(f"{file} extends {parent!r}, which is not a built-in protocol.")
    base = _read(parent) if parent else {}
    tasks, settings = table.get("tasks", []), table.get("settings", {})
    shaped = isinstance(tasks, list) and isinstance(settings, dict)
    if not shaped or not all(isinstance(each, dict) for each in (*tasks, *settings.values())):
        raise UsageError(f"In {file}, write tasks as [[tasks]] and settings as [settings.METHOD].")
    inherited = base.get("settings", {})
    merged = {key: inherited.get(key, {}) | settings.get(key, {}) for key in inherited | settings}
    return base | {"name": file.stem, "about": ""} | table | {"settings": merged}
