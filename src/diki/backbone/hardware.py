"""The device, precision and batch size to run with."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import TypeVar

import torch

from diki.backbone.int8 import can_quantise
from diki.errors import DikiError, UsageError, is_out_of_memory

T = TypeVar("T")
logger = logging.getLogger("diki")
_FLOATS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
PRECISIONS = (*_FLOATS, "int8")
# On a CPU a small batch is the fastest, since its activations stay in the cache.
_BATCH_SIZES = {"cpu": 8, "mps": 32, "cuda": 128}


@dataclass
class Hardware:
    device: torch.device
    precision: str
    batch_size: int  # images in one pass. It changes no result, and halves if memory runs out
    asked: tuple[str | None, str | None, int | None] = field(default=(None,) * 3, compare=False)

    @classmethod
    def choose(
        cls, device: str | None = None, precision: str | None = None, batch_size: int | None = None
    ) -> "Hardware":
        chosen = _device_for_int8(device) if precision == "int8" else _device(device)
        if precision is not None and precision not in PRECISIONS:
            raise UsageError(f"Unknown precision {precision!r}. Use {', '.join(PRECISIONS)}.")
        if batch_size is not None and batch_size < 1:
            raise UsageError(f"The batch size must be at least 1, not {batch_size}.")
        settled = precision or _fastest_float(chosen), batch_size or _BATCH_SIZES[chosen.type]
        return cls(chosen, *settled, asked=(device, precision, batch_size))

    @property
    def dtype(self) -> torch.dtype:
        """The type of floating-point work. Even int8 does some."""
        return _FLOATS[_fastest_float(self.device) if self.precision == "int8" else self.precision]

    def __str__(self) -> str:
        return f"{self.device} in {self.precision}"

    def retrying_smaller(self, work: Callable[[], T]) -> T:
        """Run `work`, and halve `batch_size` and start again whenever memory runs out.

        `work` must take its images `batch_size` at a time, and be safe to repeat.
        """
        with self.explaining_memory():
            while True:
                tried = self.batch_size
                try:
                    return work()
                except Exception as error:
                    if tried == 1 or not is_out_of_memory(error):
                        raise
                # Only outside the handler does the traceback let go of the failed pass's tensors.
                self.batch_size = min(self.batch_size, tried // 2)
                logger.warning(
                    "The device %s ran out of memory, so the batch size is now %d.",
                    self.device,
                    self.batch_size,
                )

    @contextmanager
    def explaining_memory(self) -> Iterator[None]:
        """Turn an allocator's failure into a message that says what helps."""
        try:
            yield
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            raise DikiError(
                f"The device {self.device} ran out of memory at --batch-size {self.batch_size}. "
                "Free some memory, or use fewer images, a smaller backbone or another --device."
            ) from error


def keep_freed_memory() -> None:
    """Have glibc keep a pass's activations for the next block, and not fault their pages in anew.

    It gives memory back to the system past twice the largest block that was ever freed, if that had
    under 32 MiB. So one such block is freed. It is never touched, and other allocators ignore it.
    """
    torch.empty(31 * 2**20, dtype=torch.uint8)


def _device(name: str | None) -> torch.device:
    present = ["cpu"]
    if torch.backends.mps.is_available():
        present = ["mps", *present]
    cards = 0
    if torch.cuda.is_available():
        cards = torch.cuda.device_count()
        present = ["cuda", *(f"cuda:{i}" for i in range(cards)), *present]
    if name not in (None, "auto", *present):
        raise UsageError(f"This machine has no device {name!r}. Use {', '.join(present)}.")
    is_named = name in present
    device = torch.device(name if name and is_named else present[0])
    if device == torch.device("cuda"):  # torchrun numbers its processes, which may share a card
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % max(cards, 1))
    if device.type == "cpu" or (fault := _fault_of(device)) is None:
        return device
    problem = f"The device {device} is there, but torch {torch.__version__} fails on it ({fault})."
    if is_named:
        raise DikiError(f"{problem} Install a torch that is built for it, or give --device cpu.")
    logger.warning("%s The cpu is used instead. Install a torch that is built for it.", problem)
    return torch.device("cpu")


def _device_for_int8(name: str | None) -> torch.device:
    if name not in (None, "auto", "cpu"):
        raise UsageError(
            f"int8 runs on the cpu, not on {name!r}. Leave --device or --precision out."
        )
    if not can_quantise():
        raise DikiError(
            f"torch {torch.__version__} has no 8-bit products for this processor. Leave "
            "--precision out, or run the task's ONNX export."
        )
    return torch.device("cpu")


@cache
def _fault_of(device: torch.device) -> str | None:
    """Run a kernel and return any error, since torch lists even cards that it cannot drive."""
    try:
        ones = torch.ones(2, 2, device=device)
        (ones @ ones).softmax(1).cpu()
    except Exception as error:
        return (str(error).strip() or type(error).__name__).splitlines()[0]
    return None


def _fastest_float(device: torch.device) -> str:
    """Choose bf16 only where it is native, since emulating it is several times slower than fp32."""
    if device.type == "cuda":
        return "bf16" if torch.cuda.get_device_capability(device)[0] >= 8 else "fp32"
    is_native = device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16")
    return "bf16" if is_native else "fp32"
