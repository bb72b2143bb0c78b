"""A backbone's files: where they are, what they say, and which weights they hold.

They are read without `transformers`, whose import alone takes longer than a prediction.
"""

import json
import os
from dataclasses import dataclass
from functools import cached_property, partial
from http import HTTPStatus
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from diki.errors import DikiError

_TOKENIZER_FILES = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"]
_TOKENIZER_FILES += ["added_tokens.json", "spiece.model", "tokenizer.model"]
_TOKENIZER_FILES += ["vocab.json", "vocab.txt", "merges.txt"]
_PROCESSOR_FILES = ["preprocessor_config.json", "processor_config.json"]
_WEIGHT_FILES = ["model*.safetensors", "pytorch_model*.bin"]  # in order of preference
MODEL_TYPES = ("siglip", "clip", "vit")


@dataclass(frozen=True)
class Checkpoint:
    name: str  # a hub id, or an absolute path
    revision: str | None
    folder: Path

    @classmethod
    def find(cls, name: str | os.PathLike[str], revision: str | None = None) -> "Checkpoint":
        """A local folder, else the hub's cache, else a download."""
        path = Path(name).expanduser()
        if path.is_dir():
            return cls(str(path.resolve()), None, path.resolve())
        if path.is_absolute() or str(name).startswith("."):
            raise DikiError(f"The backbone's folder {path} does not exist. Check the path.")
        folder = _cached(str(name), revision) or _download(str(name), revision)
        return cls(str(name), folder.name, folder)

    @cached_property
    def config(self) -> dict[str, Any]:
        config = self.read_json("config.json")
        if config.get("model_type") not in MODEL_TYPES:
            raise DikiError(
                f"{self.name} is a {config.get('model_type')!r} model, which diki does not "
                "support. Choose a SigLIP or CLIP backbone."
            )
        return config

    def read_json(self, file: str) -> dict[str, Any]:
        try:
            return dict(json.loads((self.folder / file).read_bytes()))
        except (OSError, ValueError) as error:
            raise DikiError(
                f"The backbone {self.name} has no readable {file} ({error}). "
                "Save both its model and its processor with save_pretrained."
            ) from error

    def weights(self) -> dict[str, Tensor]:
        """Every tensor, mapped from the disk: only those that are used get read."""
        weights: dict[str, Tensor] = {}
        for file in _weight_files(self.folder):
            try:
                if file.suffix == ".safetensors":
                    weights |= load_file(file)
                else:
                    weights |= torch.load(file, "cpu", weights_only=True, mmap=True)
            except (SafetensorError, RuntimeError) as error:
                raise DikiError(f"{file} is damaged ({error}). Fetch it again.") from error
        if not weights:
            raise DikiError(f"{self.name} holds no weights. It needs a model.safetensors.")
        return weights

    @cached_property
    def fingerprint(self) -> str:
        """A hash of all weights, which does not depend on how they are split into files."""
        digest = xxhash.xxh3_128()
        for name, tensor in sorted(self.weights().items()):
            if tensor.is_floating_point():
                digest.update(name.encode())
                digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
        return digest.hexdigest()


def _weight_files(folder: Path) -> list[Path]:
    for pattern in _WEIGHT_FILES:
        if files := sorted(folder.glob(pattern)):
            return files
    return []


def _cached(name: str, revision: str | None) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    for file in _PROCESSOR_FILES:
        try:
            found = try_to_load_from_cache(name, file, revision=revision)
        except ValueError:  # not the form of a hub id; the download says so
            return None
        if isinstance(found, str) and _weight_files(Path(found).parent):
            return Path(found).parent
    return None


def _download(name: str, revision: str | None) -> Path:
    """Files are asked for by name, because a mirror of the hub may not list them."""
    config = _fetch(name, revision, "config.json")
    if config is None:
        raise _not_downloaded(name, "no such model")
    checkpoint = Checkpoint(name, config.parent.name, config.parent)
    _ = checkpoint.config  # refuse a foreign model before its weights come
    fetch = partial(_fetch, name, checkpoint.revision)
    for weights in (pattern.replace("*", "") for pattern in _WEIGHT_FILES):
        if fetch(weights):
            break
        if index := fetch(f"{weights}.index.json"):
            for shard in sorted(set(checkpoint.read_json(index.name)["weight_map"].values())):
                fetch(shard)
            break
    for file in _TOKENIZER_FILES + _PROCESSOR_FILES:  # the processor last: it marks a whole copy
        fetch(file)
    return checkpoint.folder


def _fetch(name: str, revision: str | None, file: str) -> Path | None:
    """None if the hub has no such file."""
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(name, file, revision=revision))
    except Exception as error:  # the hub's errors and its HTTP client's share no base class
        answer = getattr(error.__cause__ or error, "response", None)
        if answer is not None and answer.status_code == HTTPStatus.NOT_FOUND:
            return None
        raise _not_downloaded(name, type(error).__name__) from error


def _not_downloaded(name: str, cause: str) -> DikiError:
    return DikiError(
        f"The backbone {name} is not cached and could not be downloaded ({cause}). Check its "
        "name, go online once (with HF_HUB_OFFLINE unset), or give --backbone a local folder."
    )
