"""Teach a frozen vision-language model one image-classification task after another."""

from typing import TYPE_CHECKING, Any

from diki.errors import DikiError
from diki.results import (
    Changes,
    ClassResult,
    Evaluation,
    Explanation,
    ExportReport,
    LabelScore,
    LearnReport,
    Prediction,
    Suggestion,
    Suspect,
    TaskInfo,
    Training,
)

if TYPE_CHECKING:
    from diki.bank import Bank

__all__ = [
    "Bank",
    "Changes",
    "ClassResult",
    "DikiError",
    "Evaluation",
    "Explanation",
    "ExportReport",
    "LabelScore",
    "LearnReport",
    "Prediction",
    "Suggestion",
    "Suspect",
    "TaskInfo",
    "Training",
]
__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    """`Bank` loads on first use, so that `diki --help` does not wait for torch."""
    if name == "Bank":
        from diki.bank import Bank

        return Bank
    raise AttributeError(f"module 'diki' has no attribute {name!r}")
