"""Opening a bank for a command that runs the model."""

import gc
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from diki.cli.terminal import show_device

if TYPE_CHECKING:
    from diki.bank import Bank


def import_torch() -> None:
    """Out of the garbage collector's sight, whose searches through it cost a quarter of a start."""
    if "torch" not in sys.modules:
        gc.disable()
        try:
            import torch  # noqa: F401
        finally:
            gc.freeze()
            gc.enable()


def open_bank(
    path: Path,
    device: str | None,
    precision: str | None,
    batch_size: int | None,
    cache: Path | None = None,
) -> "Bank":
    import_torch()
    from diki.bank import Bank

    bank = Bank.open(path, device=device, precision=precision, batch_size=batch_size, cache=cache)
    show_device(bank.device)
    return bank
