"""The tensors of a checkpoint's files, each read only when it is asked for."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from diki.errors import DikiError, is_out_of_memory


class SavedWeights(Mapping[str, Tensor]):
    """With `dtype`, each comes in that type, so that a whole model is never held in a wider one."""

    def __init__(self, files: Sequence[Path], dtype: torch.dtype | None = None):
        self._dtype = dtype
        self._readers: dict[str, tuple[Path, Callable[[], Tensor]]] = {}
        for file in files:
            with _naming_faults(file):
                self._readers |= {name: (file, read) for name, read in _readers(file).items()}

    def __getitem__(self, name: str) -> Tensor:
        file, read = self._readers[name]
        with _naming_faults(file):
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
def _naming_faults(file: Path) -> Iterator[None]:
    try:
        yield
    except (SafetensorError, RuntimeError, OSError, MemoryError) as error:
        if is_out_of_memory(error):
            raise DikiError(
                f"There is not enough memory to load {file}. Free some, or raise the limit."
            ) from error
        raise DikiError(f"{file} is damaged ({error}). Fetch it again.") from error
