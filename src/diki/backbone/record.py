"""A model's identity, as a bank stores it. No torch is imported here."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from diki.backbone.checkpoint import Checkpoint


@dataclass(frozen=True)
class BackboneRecord:
    """Records are equal when their weights are."""

    id: str = field(compare=False)
    revision: str | None = field(compare=False)  # None for a local folder
    fingerprint: str

    @classmethod
    def of(cls, checkpoint: "Checkpoint") -> "BackboneRecord":
        return cls(checkpoint.name, checkpoint.revision, checkpoint.fingerprint)

    def without_path(self) -> "BackboneRecord":
        """Name a local model by its folder alone, as a task's file does."""
        return self if self.revision else replace(self, id=Path(self.id).name)
