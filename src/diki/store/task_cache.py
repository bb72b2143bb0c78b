"""A bank's tasks in memory, kept in step with the disk."""

import threading
from contextlib import suppress
from pathlib import Path

from diki.backbone.model import Backbone
from diki.store.folder import BankFolder, version_of
from diki.store.reading import read_task
from diki.task.base import Task


class TaskCache:
    """A file is read again only when it has changed, whichever process changed it."""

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
        """No other task's file is read, so none can spoil the answer."""
        try:
            return self._read(self._folder.file(name))
        except FileNotFoundError:  # removed since the listing, which the next one will say
            return self._read(self._folder.file(name))

    def _read(self, file: Path) -> Task:
        with self._lock:
            version = version_of(file)
            if file not in self._loaded or self._loaded[file][0] != version:
                self._loaded[file] = version, read_task(file, self._backbone)
            return self._loaded[file][1]
