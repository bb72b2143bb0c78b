"""One task's file in place of a bank. It answers, and cannot be changed."""

import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

from diki.backbone.record import BackboneRecord
from diki.errors import DikiError
from diki.store.contents import SUFFIX, naming_damage, read_header
from diki.store.folder import BankFolder, record_of


def folder_or_file(path: str | os.PathLike[str]) -> BankFolder:
    folder = BankFolder(path)
    is_lone = folder.path.suffix.lower() == SUFFIX and not folder.path.is_dir()
    return LoneFile(path) if is_lone else folder


class LoneFile(BankFolder):
    def backbone(self) -> BackboneRecord:
        self._require()
        with naming_damage(self.path):
            return record_of(read_header(self.path)["backbone"])

    def small_model(self) -> BackboneRecord | None:
        with naming_damage(self.path):
            return next(map(record_of, _models_in(read_header(self.path))), None)

    def files(self) -> dict[str, Path]:
        self._require()
        return {unicodedata.normalize("NFC", self.path.stem): self.path}

    def _require(self) -> None:
        if not self.path.is_file():
            raise DikiError(f"There is no file {self.path}. Check the path.")

    def _refuse(self, *arguments: object, **options: object) -> NoReturn:
        raise DikiError(
            f"{self.path} is one task's file, which only answers: it has no history, and cannot "
            "be changed. Give the folder of its bank."
        )

    check_free = check_vacant = check_writable = history = locked = remove = _refuse


def _models_in(saved: Any) -> Iterator[Any]:
    """Find the second models that a header's components name, at any depth."""
    if isinstance(saved, dict):
        if isinstance(saved.get("model"), dict):
            yield saved["model"]
        saved = [*saved.values()]
    for each in saved if isinstance(saved, list) else ():
        yield from _models_in(each)
