"""How one call reads its labelled sets, and what it has to say about them."""

import logging
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

logger = logging.getLogger("diki")


class Warnings(list[str]):
    """Each is logged once, and at once, so that a user can stop before the wrong set is learned."""

    def add(self, warning: str) -> None:
        if warning not in self:
            self.append(warning)
            logger.warning("%s", warning)

    def adding(self, warnings: Iterable[str]) -> list[str]:
        for warning in warnings:
            self.add(warning)
        return list(self)


@dataclass(frozen=True)
class Reading:
    multi_label: bool = False
    image_column: str | None = None
    label_column: str | None = None
    group_column: str | None = None
    image_folder: str | os.PathLike[str] | None = None
    taught: frozenset[str] = frozenset()  # the `label_key` of each class that is known already
    warn: Callable[[str], None] = field(default_factory=lambda: Warnings().add)
    task: str | None = None  # the stored task that the set is meant for
    bgr: bool = False  # arrays are in OpenCV's order of colours

    @property
    def expects_table(self) -> bool:
        return any((self.image_column, self.label_column, self.group_column, self.image_folder))
