"""The feature cache as runs share it: keyed by the code too, and counting the time it saves."""

import json
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from pathlib import Path

import numpy as np
import xxhash
from torch import Tensor

import diki
from diki import parallel
from diki.backbone.cache import FeatureCache, source_key
from diki.backbone.model import Backbone
from diki.backbone.tower import RowsByBlock
from diki.data.images import path_of
from diki.data.labelled import LabelledSet

_CHANGE_NO_RUN = ["cli", "review", "serve", "export"]
_CHANGE_NO_RUN += ["bench/report", "bench/studies"]


class Cache(FeatureCache):
    """One a run. `borrowed_seconds` is the time that the work it reused took in earlier runs."""

    def __init__(self, folder: Path, backbone: Backbone, code: str):
        """`code` belongs in the key of whatever a method's own code decides."""
        super().__init__(folder, backbone)
        self.code = code
        self.borrowed_seconds = 0.0
        self.paid: set[str] = set()  # the entries that this run made, or has been charged for

    def remembered(self, inputs: object, learn: Callable[[], bytes]) -> bytes:
        """What `learn` gave for those inputs under this code. All processes learn, or none."""
        key = key_of(self.code, inputs)
        content = self.read(key)
        if not all(parallel.gather(content is not None)) or content is None:
            started = time.perf_counter()
            content = learn()
            self.write(key, content, time.perf_counter() - started)
        return content

    def write(self, key: str, content: bytes, seconds: float) -> None:
        self.paid.add(key_of(key))
        super().write(key, content, seconds)

    def on_reuse(self, key: str, seconds: float) -> None:
        if (entry := key_of(key)) not in self.paid:
            self.paid.add(entry)
            self.borrowed_seconds += seconds


def code_key(method: type | None = None) -> str:
    """A hash of the source that can change a result: diki's, and an outside method's file."""
    root = Path(diki.__file__).parent
    file = method and getattr(sys.modules.get(method.__module__), "__file__", None)
    is_foreign = file and not Path(file).is_relative_to(root)
    return key_of(_own_code_key(root), source_key([Path(file)]) if file and is_foreign else None)


@cache
def _own_code_key(root: Path) -> str:
    """Read once, since a running process keeps the code that it started with."""
    shown = [root / folder for folder in _CHANGE_NO_RUN]
    files = [file for file in root.rglob("*.py") if not any(map(file.is_relative_to, shown))]
    return source_key(files)


class RememberingBackbone(Backbone):
    """Encodes each list of prompts once for each branch, however many stages ask for it."""

    def __init__(self, backbone: Backbone):
        super().__init__(backbone.checkpoint, backbone.hardware)
        self._remembered: dict[str, Tensor] = {}

    def encode_texts(self, texts: Sequence[str], branch: RowsByBlock | None = None) -> Tensor:
        rows = [part for each in (branch or {}).values() for part in (each.keys, each.values)]
        key = key_of(list(texts), tensor_key(rows))
        if key not in self._remembered:
            rows_of = {text: row for row, text in enumerate(dict.fromkeys(texts))}  # so equals tie
            encoded = super().encode_texts(list(rows_of), branch)
            self._remembered[key] = encoded[[rows_of[text] for text in texts]]
        return self._remembered[key]


def key_of(*parts: object) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(parts, sort_keys=True).encode())


def tensor_key(tensors: Iterable[Tensor]) -> str:
    digest = xxhash.xxh3_64()
    for tensor in tensors:
        digest.update(tensor.detach().float().cpu().numpy().tobytes())
    return digest.hexdigest()


def set_key(data: LabelledSet) -> str:
    """Names a split wherever it lies: by each image's bytes and class."""
    digest = xxhash.xxh3_64()
    for image, target in zip(data.images, data.targets, strict=True):
        if path := path_of(image):
            digest.update(_file_digest(path, Path(path).stat().st_mtime_ns))
        else:
            digest.update(np.asarray(image).tobytes())
        digest.update(data.classes[target].encode())
    return digest.hexdigest()


@cache
def _file_digest(path: str, modified: int) -> bytes:
    return xxhash.xxh3_64_digest(Path(path).read_bytes())
