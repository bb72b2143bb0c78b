"""Find a backbone's files, read their settings and weights, and fingerprint them.

They are read without `transformers`, whose import alone takes longer than a prediction.
"""

import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from torch import Tensor

from diki.backbone import hub
from diki.errors import DikiError, is_out_of_memory

# A tokenizer needs all the files of one of these.
_VOCABULARIES = [["tokenizer.json"], ["spiece.model"], ["tokenizer.model"], ["vocab.txt"]]
_VOCABULARIES += [["vocab.json", "merges.txt"]]
_TOKENIZER_SETTINGS = "tokenizer_config.json"
_TOKENIZER_FILES = [file for files in _VOCABULARIES for file in files]
_TOKENIZER_FILES += ["special_tokens_map.json", "added_tokens.json", _TOKENIZER_SETTINGS]
_PROCESSOR_FILES = ["preprocessor_config.json", "processor_config.json"]
_WEIGHT_FILES = ["model*.safetensors", "pytorch_model*.bin"]  # in order of preference
MODEL_TYPES = ("siglip", "clip", "dinov2", "vit")
_OTHER_LIBRARY = (
    "Check its name. A model saved only for open_clip or timm cannot be read, so choose a copy "
    "that was saved by transformers."
)
_DIGITS = 32


@dataclass(frozen=True)
class Checkpoint:
    name: str  # a hub id, or an absolute path
    revision: str | None
    folder: Path

    @classmethod
    def find(cls, name: str | os.PathLike[str], revision: str | None = None) -> "Checkpoint":
        """Look for a backbone as a local folder, then in the hub's cache, and else download it."""
        path = Path(name).expanduser()
        if path.is_dir():
            return cls(str(path.resolve()), None, path.resolve())
        if path.is_absolute() or str(name).startswith("."):
            raise DikiError(f"The backbone's folder {path} does not exist. Check the path.")
        folder = hub.cached_folder(str(name), revision)
        if folder and _is_whole(cached := cls(str(name), folder.name, folder)):
            return cached
        return _download(str(name), revision)

    def tokenizer_folder(self) -> Path:
        """Give the tokenizer's folder, fetching its files only now: stored labels need none.

        Without a vocabulary, `transformers` would make up an empty one, and read all texts alike.
        """

        def has(files: list[str]) -> bool:
            return all((self.folder / file).exists() for file in files)

        if self.revision and not any(has([*files, _TOKENIZER_SETTINGS]) for files in _VOCABULARIES):
            try:
                for file in _TOKENIZER_FILES:
                    hub.fetch(self.name, self.revision, file)
            except DikiError as error:
                if not any(map(has, _VOCABULARIES)):
                    raise DikiError(f"The cache lacks the tokenizer. {error}") from error
        if not any(map(has, _VOCABULARIES)):
            raise DikiError(
                f"The backbone {self.name} has no tokenizer. Save its tokenizer beside its "
                "weights, with save_pretrained."
            )
        return self.folder

    @cached_property
    def config(self) -> dict[str, Any]:
        config = self.read_json("config.json")
        if config.get("model_type") == "siglip2":  # SigLIP 2 of a fixed size says "siglip"
            raise DikiError(
                f"{self.name} is a NaFlex model, whose images have no fixed size, and diki does "
                "not support that. Choose a SigLIP 2 of fixed size, such as "
                "google/siglip2-base-patch16-224."
            )
        if "model_type" not in config:
            raise DikiError(f"The config.json of {self.name} names no model type. {_OTHER_LIBRARY}")
        if config["model_type"] == "dinov2_with_registers":  # its weights say how many it has
            config["model_type"] = "dinov2"
        if config["model_type"] not in MODEL_TYPES:
            raise DikiError(
                f"{self.name} is a {config['model_type']!r} model, which diki does not "
                "support. Choose a SigLIP, CLIP, DINOv2 or ViT backbone."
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

    def weights(self, dtype: torch.dtype | None = None) -> "SavedWeights":
        return SavedWeights(self._weight_files(), dtype)

    @cached_property
    def fingerprint(self) -> str:
        fingerprint = fingerprint_of(self._weight_files())
        if self.revision is None and last_seen(fingerprint) != self.folder:
            with suppress(OSError):
                _folder_note(fingerprint).write_bytes(os.fsencode(self.folder))
        return fingerprint

    def _weight_files(self) -> list[Path]:
        if not (files := _weight_files(self.folder)):
            raise DikiError(f"{self.name} holds no weights. It needs a model.safetensors.")
        return files


def _weight_files(folder: Path) -> list[Path]:
    for pattern in _WEIGHT_FILES:
        if files := sorted(folder.glob(pattern)):
            return files
    return []


def _is_whole(checkpoint: Checkpoint) -> bool:
    """Check that all but the tokenizer is cached. Other programs fetch only what they need."""
    folder, weights = checkpoint.folder, _weight_files(checkpoint.folder)
    if not weights or not any((folder / file).exists() for file in _PROCESSOR_FILES):
        return False
    index = next(folder.glob(f"*{weights[0].suffix}.index.json"), None)
    return index is None or all((folder / shard).exists() for shard in _shards(checkpoint, index))


def _shards(checkpoint: Checkpoint, index: Path) -> list[str]:
    return sorted(set(checkpoint.read_json(index.name)["weight_map"].values()))


def _download(name: str, revision: str | None) -> Checkpoint:
    config = hub.fetch(name, revision, "config.json", if_absent=_OTHER_LIBRARY)
    assert config is not None
    checkpoint = Checkpoint(name, config.parent.name, config.parent)
    _ = checkpoint.config  # refuse a foreign model before its weights come
    fetch = partial(hub.fetch, name, checkpoint.revision)
    for weights in (pattern.replace("*", "") for pattern in _WEIGHT_FILES):
        if fetch(weights):
            break
        if index := fetch(f"{weights}.index.json"):
            for shard in _shards(checkpoint, index):
                fetch(shard)
            break
    for file in _TOKENIZER_FILES + _PROCESSOR_FILES:  # the processor, last, marks a whole copy
        fetch(file)
    return checkpoint


class SavedWeights(Mapping[str, Tensor]):
    """Weights read on demand, each cast to `dtype`, so no whole model is held in a wider type."""

    def __init__(self, files: Sequence[Path], dtype: torch.dtype | None = None):
        self._dtype = dtype
        self._readers: dict[str, tuple[Path, Callable[[], Tensor]]] = {}
        for file in files:
            with _explaining_read_errors(file):
                self._readers |= {name: (file, read) for name, read in _readers(file).items()}

    def __getitem__(self, name: str) -> Tensor:
        file, read = self._readers[name]
        with _explaining_read_errors(file):
            return read().to(self._dtype)

    def __contains__(self, name: object) -> bool:
        return name in self._readers

    def __iter__(self) -> Iterator[str]:
        return iter(self._readers)

    def __len__(self) -> int:
        return len(self._readers)


def _readers(file: Path) -> dict[str, Callable[[], Tensor]]:
    if file.suffix == ".safetensors":
        # The pages of a mapped file would stay in memory beside the packed weights.
        opened = safe_open(file, "pt", backend="pread")
        return {name: partial(opened.get_tensor, name) for name in opened.offset_keys()}
    mapped = torch.load(file, "cpu", weights_only=True, mmap=True)
    return {name: tensor.detach for name, tensor in mapped.items()}


@contextmanager
def _explaining_read_errors(file: Path) -> Iterator[None]:
    try:
        yield
    except (SafetensorError, RuntimeError, OSError, MemoryError) as error:
        if is_out_of_memory(error):
            raise DikiError(
                f"There is not enough memory to load {file}. Free some, or raise the limit."
            ) from error
        raise DikiError(f"{file} is damaged ({error}). Fetch it again.") from error


def fingerprint_of(files: Sequence[Path]) -> str:
    """Hash the weights, in a way that does not depend on how they are split into files.

    Reading them all takes longer than a prediction, so the hash is kept in Hugging Face's cache.
    """
    note = None
    with suppress(OSError, ValueError):  # a cache that cannot be used only costs time
        note = _fingerprint_file(files)
        if len(known := note.read_text("ascii")) == _DIGITS:
            return known
    digest, weights = xxhash.xxh3_128(), SavedWeights(files)
    for name in sorted(weights):
        if (tensor := weights[name]).is_floating_point():
            digest.update(name.encode())
            digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    if note:
        with suppress(OSError):
            note.write_text(digest.hexdigest(), "ascii")
    return digest.hexdigest()


def last_seen(fingerprint: str) -> Path | None:
    """Give the folder that a local model was last loaded from on this machine."""
    with suppress(OSError):
        return Path(os.fsdecode(_folder_note(fingerprint).read_bytes()))
    return None


def _folder_note(fingerprint: str) -> Path:
    from huggingface_hub import cached_assets_path

    return cached_assets_path("diki", "folders") / xxhash.xxh3_128_hexdigest(fingerprint.encode())


def _fingerprint_file(files: Sequence[Path]) -> Path:
    from huggingface_hub import cached_assets_path

    states = [(file, file.stat()) for file in files]
    key = [(str(file), s.st_size, s.st_mtime_ns, s.st_ctime_ns) for file, s in states]
    name = xxhash.xxh3_128_hexdigest(ascii(key).encode())
    return cached_assets_path("diki", "fingerprints") / name
