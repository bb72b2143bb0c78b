"""Tensors of one shape, kept in memory while they are few and in a temporary file beyond."""

import tempfile
import weakref
from collections.abc import Iterable

import torch
from torch import Tensor

from diki.errors import DikiError

MEMORY_BYTES = 512 * 2**20


class Spool:
    """Rows go in and come out by number, in any order. One thread at a time may use it."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(MEMORY_BYTES)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._offsets: dict[int, int] = {}
        self._row = torch.empty(0)

    def put(self, rows: Iterable[int], tensors: Tensor) -> None:
        self._row = torch.empty(tensors.shape[1:], dtype=tensors.dtype, device="meta")
        try:
            for row, tensor in zip(rows, tensors.cpu().contiguous(), strict=True):
                self._offsets[row] = self._file.seek(0, 2)
                self._file.write(_bytes_of(tensor))
        except OSError as error:
            raise DikiError(
                f"Cannot cache images in {tempfile.gettempdir()} ({error.strerror}). "
                "Free some space there, or set TMPDIR to a larger disk."
            ) from error

    def __getitem__(self, rows: Tensor) -> Tensor:
        tensors = torch.empty(len(rows), *self._row.shape, dtype=self._row.dtype)
        for row, tensor in zip(rows.tolist(), tensors, strict=True):
            self._file.seek(self._offsets[row])
            self._file.readinto(_bytes_of(tensor))
        return tensors


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data
