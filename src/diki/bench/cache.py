"""Work that runs on one backbone share, kept on disk with the time that it took."""

import json
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path

import numpy as np
import torch
import xxhash
from safetensors.torch import load_file, save
from torch import Tensor

from diki import __version__, parallel
from diki.backbone.model import Backbone
from diki.backbone.tower import RowsByBlock
from diki.data.images import path_of
from diki.data.labelled import LabelledSet
from diki.store.atomic import write_whole


class Cache:
    """One a run. `borrowed_seconds` is the time that the work it reused took in earlier runs."""

    def __init__(self, folder: Path, backbone: Backbone):
        identity = key_of(__version__, backbone.checkpoint.fingerprint, backbone.hardware.precision)
        self.folder = folder / key_of(identity, repr(backbone.preprocessing))
        self.borrowed_seconds = 0.0
        self.paid: set[str] = set()  # the keys that this run made, or has been charged for

    def read(self, key: str) -> dict[str, Tensor] | None:
        file = self.folder / f"{key}.safetensors"
        if not file.exists():
            return None
        tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
        if key not in self.paid:
            self.paid.add(key)
            self.borrowed_seconds += float(tensors["seconds"])
        return tensors

    def write(self, key: str, tensors: dict[str, Tensor], seconds: float) -> None:
        self.paid.add(key)
        content = save(tensors | {"seconds": torch.tensor(seconds)})
        parallel.once(lambda: write_whole(self.folder / f"{key}.safetensors", content))


class RememberingBackbone(Backbone):
    """Encodes each list of prompts once for each branch, however many stages ask for it."""

    def __init__(self, backbone: Backbone):
        super().__init__(backbone.checkpoint, backbone.hardware)
        self._remembered: dict[str, Tensor] = {}

    def encode_texts(self, texts: Sequence[str], branch: RowsByBlock | None = None) -> Tensor:
        rows = [part for each in (branch or {}).values() for part in (each.keys, each.values)]
        key = key_of(list(texts), tensor_key(rows))
        if key not in self._remembered:
            self._remembered[key] = super().encode_texts(texts, branch)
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
