"""The processes that share one job under `torchrun`. Alone, each function does the obvious.

Row r of a set always belongs to process r mod n, so no process decodes another's images.
"""

import importlib
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from diki.errors import DikiError

T = TypeVar("T")


@contextmanager
def joined(device: torch.device) -> Iterator[None]:
    """Join the other processes, if `torchrun` started this one."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or dist.is_initialized():
        yield
        return
    # The first optimiser imports this module, whose default arguments hold on to any group that
    # exists by then. The group's threads would outlive the job, and can abort Python as it exits.
    importlib.import_module("torch.distributed.nn")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
    try:
        yield
    finally:
        dist.destroy_process_group()


def count() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if count() > 1 else 0


def own(rows: Tensor) -> Tensor:
    return rows[rows % count() == rank()]


def by_rows(work: Callable[[list[int]], Tensor], rows: Sequence[int]) -> Tensor:
    """`work` gives a result for each of this process's rows. Returns those of all `rows`."""
    if count() == 1:
        return work(list(rows))
    share = [row for row in rows if row % count() == rank()]
    everywhere: dict[int, Tensor] = {}
    for its_rows, results in gather((share, work(share) if share else torch.empty(0))):
        everywhere.update(zip(its_rows, results, strict=True))
    return torch.stack([everywhere[row] for row in rows])


def add_up(tensors: Sequence[Tensor]) -> None:
    """Replace each tensor by its sum over the processes."""
    if count() > 1:
        for tensor in tensors:
            dist.all_reduce(tensor)


def gather(item: T) -> list[T]:
    """Every process's item, in order of rank."""
    if count() == 1:
        return [item]
    items: list[Any] = [None] * count()
    dist.all_gather_object(items, item)
    return items


def once(action: Callable[[], object]) -> None:
    """Only the first process acts. The others wait for it, and fail if it does."""
    failure = None
    if rank() == 0:
        try:
            action()
        except DikiError as error:
            failure = error
    if first := gather(failure)[0]:
        raise first
