"""How long work reports itself."""

from collections.abc import Callable

Progress = Callable[[str, int, int], None]  # the stage, how much is done, and how much there is


def silent(stage: str, done: int, total: int) -> None:
    """Report nothing."""
