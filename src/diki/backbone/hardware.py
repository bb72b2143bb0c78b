"""The device, precision and batch size to run with."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from diki.errors import DikiError, UsageError

PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# On a CPU a small batch is the fastest, since its activations stay in the cache.
_BATCH_SIZES = {"cpu": 8, "mps": 32, "cuda": 128}


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    precision: str
    batch_size: int  # images in one pass; it bounds memory and changes no result

    @classmethod
    def choose(
        cls, device: str | None = None, precision: str | None = None, batch_size: int | None = None
    ) -> "Hardware":
        chosen = _device(device)
        if precision is not None and precision not in PRECISIONS:
            raise UsageError(f"Unknown precision {precision!r}. Use {', '.join(PRECISIONS)}.")
        if batch_size is not None and batch_size < 1:
            raise UsageError(f"The batch size must be at least 1, not {batch_size}.")
        precision = precision or ("bf16" if _has_native_bf16(chosen) else "fp32")
        return cls(chosen, precision, batch_size or _BATCH_SIZES[chosen.type])

    @property
    def dtype(self) -> torch.dtype:
        return PRECISIONS[self.precision]

    @contextmanager
    def explaining_memory(self) -> Iterator[None]:
        """Turn an allocator's failure into a message that names the option that helps."""
        try:
            yield
        except (MemoryError, RuntimeError) as error:
            signs = ("out of memory", "can't allocate memory")
            known = isinstance(error, MemoryError | torch.OutOfMemoryError)
            if not known and not any(sign in str(error) for sign in signs):
                raise
            raise DikiError(
                f"The device {self.device} ran out of memory at {self.batch_size} images a pass. "
                "Give a smaller --batch-size."
            ) from error


def _device(name: str | None) -> torch.device:
    present = ["cpu"]
    if torch.backends.mps.is_available():
        present = ["mps", *present]
    if torch.cuda.is_available():
        present = ["cuda", *(f"cuda:{i}" for i in range(torch.cuda.device_count())), *present]
    if name in (None, "auto"):
        name = present[0]
    if name not in present:
        raise UsageError(f"This machine has no device {name!r}. Use {', '.join(present)}.")
    if name == "cuda":
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))  # set by torchrun
    return torch.device(name)


def _has_native_bf16(device: torch.device) -> bool:
    """Emulated bf16 is several times slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
