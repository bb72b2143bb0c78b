"""A task and its examples as one file. docs/reference/bank-format.md lists every key and tensor.

A component is a dataclass, and is stored field by field: a tensor under the path of its field, such
as `gate.targets`, and anything else at that path in the header. Where a field may hold one of
several classes, the header has the `kind` of the one that it holds. A field holds a tensor,
`Features`, `Shares`, a number, text, or a dataclass or tuple of those. So a new component needs no
code here, and renaming a field changes the format. A tensor that is annotated with the names of its
axes is checked against them when it is read.
"""

import json
import threading
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, fields, is_dataclass, replace
from functools import cache, partial
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, NamedTuple, get_args, get_origin, get_type_hints

import numpy as np
import torch
from torch import Tensor

import diki.model.paper  # noqa: F401 (a member is found by its kind, once its class exists)
from diki.backbone.encoder import ADAPTED, Features, Part, Shares
from diki.backbone.model import Backbone
from diki.backbone.record import BackboneRecord
from diki.errors import DamagedBankError, DikiError, UsageError
from diki.model.examples import Classes, Examples
from diki.model.frames import Frames
from diki.model.task import Task
from diki.model.tuned import TunedMember, Tuning
from diki.store import migrate
from diki.store.contents import (
    COPY_OF,
    EXAMPLES,
    FORMAT,
    checksums,
    file_pieces,
    naming_damage,
    read_contents,
    version_in,
)
from diki.store.folder import BankFolder, TaskContent, check_backbone, stamp_of
from diki.store.migrate import Arrays, Header
from diki.store.sources import sources_bytes, sources_of, with_folders

_hints = cache(
    partial(get_type_hints, localns={"Tuning": Tuning, "Frames": Frames}, include_extras=True)
)
_CLASS_KEYS = {"classes": tuple[str, ...], "descriptions": tuple[str, ...], "template": str}
_NAME_ENCODING = ("utf-8", "surrogatepass")
_OF_THE_TASK = ("classes", "preprocessing", "method", "tuning")  # which its examples share


class StoredTask(NamedTuple):
    """All of one file from one reading, so that it agrees whatever another process does."""

    name: str
    task: Task
    examples: Examples  # without features for a task of `diki`, and none in a copy for sharing

    @property
    def is_copy(self) -> bool:
        """Say whether it is a copy for sharing, which knows none of its images."""
        return not len(self.task.digests)

    @property
    def with_features(self) -> Examples:
        if self.is_copy:
            raise DikiError(self.refit_refusal)
        if not self.examples.features.parts:
            raise DikiError(
                f"{self.name!r} is a task of the method diki, which keeps no examples and cannot "
                "be updated, trained or audited, nor suggest images. Learn the new images as a "
                "task of their own, or learn this one anew from all its images with --replace. "
                "Tasks of diki-plus and ridge keep their examples."
            )
        return self.examples

    @property
    def refit_refusal(self) -> str | None:
        """Why a new fit would lose a part of the task, as it can for one that was migrated."""
        if self.is_copy:
            return (
                f"{self.name!r} is a copy for sharing, which only answers: it has no examples to "
                "update, train, audit or suggest by. Use the task that it was exported from."
            )
        missing, kept = self.examples.missing, len(self.examples)
        lost = ["its branch"] if self.task.branch and not self.examples.tuning else []
        lost += [f"{missing:,} of its {kept + missing:,} images"] if missing else []
        if not lost:
            return None
        return (
            f"The task {self.name!r} was stored without all that a new fit needs, and would "
            f"lose {' and '.join(lost)}. `diki update` can only rename its classes. For any other "
            "change, learn it anew from its images with `diki learn --replace`."
        )


def task_content(
    task: Task, examples: Examples | None, backbone: Backbone, copy_of: str | None = None
) -> TaskContent:
    """Make a task's file. It holds no path: a local backbone goes by its folder's name."""
    record, classes = asdict(BackboneRecord.of(backbone.checkpoint).without_path()), task.classes
    arrays = {"texts": classes.texts.contiguous().numpy()}
    header: Header = {
        "format": FORMAT,
        "backbone": record,
        "classes": classes.names,
        "descriptions": classes.descriptions,
        "template": classes.template,
        "prompts": classes.prompts,
        **_saved_fields(task, "", arrays, skipped=["classes", "version"]),
        "examples": None,
        **({COPY_OF: copy_of} if copy_of else {}),
    }
    if examples is not None:
        header["examples"] = _saved_fields(examples, EXAMPLES, arrays, ["origins", *_OF_THE_TASK])
        names = [[origin.name for origin in its] for its in examples.origins]
        text = json.dumps(names, ensure_ascii=False).encode(*_NAME_ENCODING)
        arrays[f"{EXAMPLES}names"] = np.frombuffer(text, np.uint8)
    header["checksums"] = checksums(header, arrays)
    sources = sources_bytes(examples.origins) if examples else None
    checksum = header["checksums"].get("examples", "0")
    pieces, version = file_pieces(header, arrays), version_in(header, arrays)
    return TaskContent(pieces, version, checksum, sources, task.small_model)


def read_task(file: Path, backbone: Backbone) -> Task:
    """Read what answering needs, and none of the examples."""
    return _read(file, backbone, with_examples=False).task


def read_stored(file: Path, backbone: Backbone) -> StoredTask:
    return _read(file, backbone, with_examples=True)


def read_version(
    folder: BankFolder, names: Iterable[str], version: str, backbone: Backbone
) -> StoredTask:
    """Read a version that the history of one of those tasks has."""
    histories = {name: folder.history(name) for name in names}
    if len(histories) > 1:
        histories = {name: each for name, each in histories.items() if each.named(version)}
    if len(histories) != 1:
        raise UsageError(
            f"{version!r} does not name a version of one task. Give --task, and a version that "
            "`diki history` lists."
        )
    ((name, history),) = histories.items()
    return read_stored(history.files()[history.find(version).version], backbone)._replace(name=name)


def _read(file: Path, backbone: Backbone, *, with_examples: bool) -> StoredTask:
    with naming_damage(file):
        header, arrays = read_contents(file, examples=with_examples)
        ours = BackboneRecord.of(backbone.checkpoint)
        check_backbone(file, BackboneRecord(**header["backbone"]), ours)
        version = version_in(header, arrays)
        header = migrate.to_current_layout(header, arrays, backbone)
        names, descriptions, template = (
            _loaded(hint, header, key, key, arrays) for key, hint in _CLASS_KEYS.items()
        )
        texts, has_tags = torch.from_numpy(arrays["texts"]), header["head"]["kind"] == "tags"
        if not len(names) == len(descriptions) == len(texts):
            raise ValueError("its classes, their descriptions and their texts differ in number")
        classes = Classes(names, descriptions, template, texts, has_tags)
        task = _loaded_fields(Task, header, "", arrays, classes=classes, version=version)
        plain = replace(task.preprocessing, levels=None, verbatim=False)
        if plain not in (backbone.preprocessing, backbone.whole_picture):
            raise DamagedBankError(
                f"{file} was learned with other image preprocessing than {ours.id} has now. "
                "Restore the backbone's processor settings, or learn the task again."
            )
        examples = Examples.of(classes, task.preprocessing, [])
        if with_examples and header["examples"]:
            examples = _read_examples(file, header, arrays, task)
        return StoredTask(file.stem, *migrate.completed(header, task, examples))


def _read_examples(file: Path, header: Header, arrays: Arrays, task: Task) -> Examples:
    names = json.loads(arrays[f"{EXAMPLES}names"].tobytes().decode(*_NAME_ENCODING))
    tunings = (it.tuning for it in task.head.members if isinstance(it, TunedMember))
    return _loaded_fields(
        Examples,
        header["examples"],
        EXAMPLES,
        arrays,
        origins=with_folders(names, sources_of(file, header["checksums"]["examples"])),
        classes=task.classes,
        preprocessing=task.preprocessing,
        method=task.method,
        tuning=next(tunings, None) if f"{EXAMPLES}features.{ADAPTED.name}" in arrays else None,
    )


def _saved_fields(value: Any, prefix: str, arrays: Arrays, skipped: Sequence[str] = ()) -> Header:
    """Put a component's tensors into `arrays`, and return the rest of it, for the header."""
    saved = {"kind": value.kind} if hasattr(value, "kind") else {}
    for name in [each.name for each in fields(value) if each.name not in skipped]:
        path, held = prefix + name, getattr(value, name)
        if isinstance(held, Tensor):
            arrays[path] = held.contiguous().numpy()
        elif isinstance(held, Features):
            for part, values in held.parts.items():
                arrays[f"{path}.{part.name}"] = values.contiguous().numpy()
        else:
            saved[name] = _saved(held, path, arrays)
    return saved


def _saved(value: Any, path: str, arrays: Arrays) -> Any:
    if is_dataclass(value):
        return _saved_fields(value, f"{path}.", arrays)
    if isinstance(value, Mapping):  # the shares of some parts
        return {part.name: share for part, share in value.items()}
    if isinstance(value, tuple):
        return [_saved(each, f"{path}.{at}", arrays) for at, each in enumerate(value)]
    return value


def _loaded(hint: Any, saved: Any, key: Any, path: str, arrays: Arrays) -> Any:
    """Read a field of that type, whose part of the header is `saved[key]`."""
    if hint is Tensor:
        return torch.from_numpy(arrays[path])
    if hint is Features:
        names = (name for name in arrays if name.rpartition(".")[0] == path)
        found = sorted((Part.named(name.rpartition(".")[2]), name) for name in names)
        return Features({part: torch.from_numpy(arrays[name]) for part, name in found})
    value, options = saved[key], get_args(hint) if isinstance(hint, UnionType) else (hint,)
    if hint == Shares:
        return {Part.named(name): float(share) for name, share in value.items()}
    if isinstance(value, list) and get_origin(options[0]) is tuple:
        item = get_args(options[0])[0]
        return tuple(_loaded(item, value, at, f"{path}.{at}", arrays) for at in range(len(value)))
    if isinstance(value, dict):
        cls = _class_of(options, value.get("kind"), path)
        return _loaded_fields(cls, value, f"{path}.", arrays)
    if type(value) not in options and not (type(value) is int and float in options):
        raise ValueError(f"its {path} cannot be {json.dumps(value)}")
    return value


def _loaded_fields(cls: Any, saved: Header, prefix: str, arrays: Arrays, **given: Any) -> Any:
    lengths = dict(zip(("classes", "features"), arrays["texts"].shape, strict=True))
    for name in [each.name for each in fields(cls) if each.name not in given]:
        hint = _hints(cls)[name]
        hint, *axes = get_args(hint) if get_origin(hint) is Annotated else [hint]
        given[name] = _loaded(hint, saved, name, prefix + name, arrays)
        if axes:
            shape, names = [*given[name].shape], axes[0].split()
            wanted = [lengths.setdefault(*each) for each in zip(names, shape, strict=True)]
            if shape != wanted:
                raise ValueError(f"{prefix}{name} has the shape {shape}, not {wanted}")
    return cls(**given)


def _class_of(named: Sequence[type], kind: str | None, path: str) -> type:
    """Find the class of that `kind` among those that are named, and their subclasses."""
    options = [*named]
    for option in options:
        if is_dataclass(option) and vars(option).get("kind") == kind:
            return option
        options += option.__subclasses__()
    raise ValueError(f"its {path} is of the unknown kind {kind!r}")


class TaskCache:
    """A bank's tasks in memory. A file is read again when it has changed, by whichever process."""

    def __init__(self, folder: BankFolder, backbone: Backbone):
        self._folder = folder
        self._backbone = backbone
        self._lock = threading.Lock()
        self._loaded: dict[Path, tuple[tuple[int, ...], Task]] = {}

    def all(self) -> dict[str, Task]:
        files = self._folder.files()
        with self._lock:
            for gone in self._loaded.keys() - files.values():
                del self._loaded[gone]
        tasks = {}
        for name, file in files.items():
            with suppress(FileNotFoundError):  # removed since the listing
                tasks[name] = self._read(file)
        return tasks

    def one(self, name: str) -> Task:
        """Read no other task's file, so that none can spoil the answer."""
        try:
            return self._read(self._folder.file(name))
        except FileNotFoundError:  # removed since the listing, which the next one will say
            return self._read(self._folder.file(name))

    def _read(self, file: Path) -> Task:
        with self._lock:
            stamp = stamp_of(file)
            if file not in self._loaded or self._loaded[file][0] != stamp:
                self._loaded[file] = stamp, read_task(file, self._backbone)
            return self._loaded[file][1]
