"""How a call reports on itself while it runs: its progress, and its warnings."""

import logging
from collections.abc import Callable, Iterable

Progress = Callable[[str, int, int], None]  # the stage, how much is done, and how much there is


def silent(stage: str, done: int, total: int) -> None:
    """Report nothing."""


class Warnings(list[str]):
    """The warnings of one call. Each is logged once, and at once, so that a user can stop it."""

    def add(self, warning: str) -> None:
        if warning not in self:
            self.append(warning)
            logging.getLogger("diki").warning("%s", warning)

    def adding(self, warnings: Iterable[str]) -> list[str]:
        for warning in warnings:
            self.add(warning)
        return list(self)
