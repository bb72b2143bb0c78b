"""Caches of computed features: on disk, with a file for each, or the last few in memory.

An entry on disk is a checksum, the seconds that it took, and its content. Entries appear by a
rename and never change, so any number of processes and machines may share the folder without a
lock.
"""

import os
import struct
import threading
import time
import uuid
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import Protocol

import torch
import xxhash
from safetensors.torch import load, save
from torch import Tensor

from diki.backbone.model import Backbone
from diki.errors import DikiError

_PREAMBLE = struct.Struct("<Qd")
_ENTRIES = 256


class Cache(Protocol):
    def tensors(self, keys: Sequence[str], compute: Callable[[list[int]], Tensor]) -> Tensor:
        """Give a row for each key. `compute` is given the positions of those that are missing."""


class FeatureCache:
    """A cache on disk, with a subfolder for each backbone. A key names the pixels and the pass."""

    def __init__(self, folder: str | os.PathLike[str], backbone: Backbone):
        model = (backbone.checkpoint.fingerprint, backbone.hardware.precision)
        self._root = Path(folder).expanduser()
        self._folder = self._root / _hashed(
            repr((*model, backbone.preprocessing, _code_of_passes()))
        )

    def tensors(self, keys: Sequence[str], compute: Callable[[list[int]], Tensor]) -> Tensor:
        found = {
            position: load(content)["value"]
            for position, key in enumerate(keys)
            if (content := self.read(key))
        }
        if missing := [position for position in range(len(keys)) if position not in found]:
            started = time.perf_counter()
            found.update(zip(missing, compute(missing), strict=True))
            seconds = (time.perf_counter() - started) / len(missing)
            for position in missing:
                self.write(keys[position], save({"value": found[position].contiguous()}), seconds)
        return torch.stack([found[position] for position in range(len(keys))])

    def read(self, key: str) -> bytes | None:
        """Return None for an entry that is missing or damaged, which is then simply made again."""
        try:
            entry = self._file(key).read_bytes()
            checksum, seconds = _PREAMBLE.unpack_from(entry)
        except (OSError, struct.error):
            return None
        content = entry[_PREAMBLE.size :]
        if checksum != xxhash.xxh3_64_intdigest(content):
            return None
        self.on_reuse(key, seconds)
        return content

    def write(self, key: str, content: bytes, seconds: float) -> None:
        file = self._file(key)
        draft = file.with_name(f".{uuid.uuid4().hex}")
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            draft.write_bytes(_PREAMBLE.pack(xxhash.xxh3_64_intdigest(content), seconds) + content)
            draft.replace(file)
        except OSError as error:
            raise DikiError(
                f"Cannot write {self._root}, the cache ({error.strerror}). Give another folder, "
                "or free some space."
            ) from error

    def on_reuse(self, key: str, seconds: float) -> None:
        """Do nothing. A subclass overrides this to count the time that a cache hit saved."""

    def _file(self, key: str) -> Path:
        name = _hashed(key)
        return self._folder / name[:2] / name[2:]


def source_key(files: Iterable[Path]) -> str:
    """Hash the contents of some source files, whatever their paths and order."""
    return _hashed(repr(sorted(_hashed(file.read_text("utf-8", "replace")) for file in files)))


@cache
def _code_of_passes() -> str:
    """Hash this package, so that no entry outlives an edit or an upgrade that may change it."""
    return source_key(Path(__file__).parent.glob("*.py"))


def _hashed(text: str) -> str:
    return xxhash.xxh3_128_hexdigest(text.encode())


class RecentFeatures:
    """A cache in memory of the last few images' features, for repeated questions about them."""

    def __init__(self) -> None:
        self._entries: OrderedDict[str, Tensor] = OrderedDict()
        self._lock = threading.Lock()

    def tensors(self, keys: Sequence[str], compute: Callable[[list[int]], Tensor]) -> Tensor:
        with self._lock:
            found = {at: self._entries[key] for at, key in enumerate(keys) if key in self._entries}
        if missing := [at for at in range(len(keys)) if at not in found]:
            found.update(zip(missing, compute(missing), strict=True))
        with self._lock:
            for at, key in enumerate(keys):
                self._entries[key] = found[at]
                self._entries.move_to_end(key)
            while len(self._entries) > _ENTRIES:
                self._entries.popitem(last=False)
        return torch.stack([found[at] for at in range(len(keys))])
