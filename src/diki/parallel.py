"""Share one job among the processes of `torchrun`. Each function also works in a lone process.

Row r of a set always belongs to process r mod n, so no process decodes another's images.
"""

import importlib
import logging
import os
import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from diki.errors import DikiError

T = TypeVar("T")
logger = logging.getLogger("diki")
_between_cards: list[Any] = []  # NCCL's group, while there is one
_joined = threading.Event()


@contextmanager
def joined(device: torch.device) -> Iterator[None]:
    """Join the other processes, if `torchrun` started this one."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or count() > 1:
        yield
        return
    if not dist.is_available():
        raise DikiError("This build of torch cannot share work. Run diki without torchrun.")
    # The first optimiser imports this module, whose default arguments hold on to any group that
    # exists by then. The group's threads would outlive the job, and can abort Python as it exits.
    importlib.import_module("torch.distributed.nn")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("gloo")
    try:
        if _can_use_nccl(device):
            _between_cards.append(dist.new_group(backend="nccl"))
        _joined.set()
        yield
    finally:
        _joined.clear()
        _between_cards.clear()
        dist.destroy_process_group()


def is_joined() -> bool:
    """Say whether `joined` made the group. In a caller's own, each process has its own images."""
    return _joined.is_set()


def _can_use_nccl(device: torch.device) -> bool:
    """Decide, alike in every process, if NCCL works: it needs a card each, and not Windows."""
    card = (socket.gethostname(), str(device)) if device.type != "cpu" else None
    cards = list(filter(None, gather(card)))
    if len(set(cards)) < len(cards):
        logger.warning(
            "%d processes share %d devices, which is slower than one process a device. Lower "
            "--nproc-per-node.",
            len(cards),
            len(set(cards)),
        )
        return False
    return all(gather(device.type == "cuda" and dist.is_nccl_available()))


def count() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if count() > 1 else 0


def own_rows(rows: Tensor) -> Tensor:
    return rows[rows % count() == rank()]


def by_rows(work: Callable[[list[int]], Tensor], rows: Sequence[int]) -> Tensor:
    """Run `work` on this process's share of `rows`, and return the results for all of them."""
    if count() == 1:
        return work(list(rows))
    share = [row for row in rows if row % count() == rank()]
    everywhere: dict[int, Tensor] = {}
    for its_rows, results in gather((share, work(share) if share else torch.empty(0))):
        everywhere.update(zip(its_rows, results, strict=True))
    return torch.stack([everywhere[row] for row in rows])


def add_up(tensors: Sequence[Tensor]) -> None:
    """Replace each tensor by its sum over the processes. Without NCCL, the CPU does the sum."""
    for tensor in tensors if count() > 1 else ():
        group = _between_cards[0] if _between_cards and tensor.is_cuda else None
        total = (tensor.cpu() if group is None else tensor).contiguous()
        dist.all_reduce(total, group=group)
        tensor.copy_(total)


def gather(item: T) -> list[T]:
    """Collect every process's item, in order of rank."""
    if count() == 1:
        return [item]
    items: list[Any] = [None] * count()
    dist.all_gather_object(items, item)
    return items


def once(action: Callable[[], object]) -> None:
    """Run `action` in the first process only. The others wait for it, and fail if it does."""
    failure = None
    if rank() == 0:
        try:
            action()
        except DikiError as error:
            failure = error
    if first := gather(failure)[0]:
        raise first
