"""Teach a frozen vision-language model one image-classification task after another."""

from typing import TYPE_CHECKING, Any

from diki.errors import DikiError
from diki.results import (
    Changes,
    ClassResult,
    Comparison,
    DataReport,
    Evaluation,
    Explanation,
    ExportReport,
    LabelScore,
    LearnReport,
    Prediction,
    Suggestion,
    Summary,
    Suspect,
    TaskInfo,
    Training,
    Version,
)

if TYPE_CHECKING:
    from diki.bank import Bank
    from diki.review.inspect import inspect

__all__ = [
    "Bank",
    "Changes",
    "ClassResult",
    "Comparison",
    "DataReport",
    "DikiError",
    "Evaluation",
    "Explanation",
    "ExportReport",
    "LabelScore",
    "LearnReport",
    "Prediction",
    "Suggestion",
    "Summary",
    "Suspect",
    "TaskInfo",
    "Training",
    "Version",
    "inspect",
]
__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    """These load on first use, so that `diki --help` does not wait for torch."""
    if name == "Bank":
        from diki.bank import Bank

        return Bank
    if name == "inspect":
        from diki.review.inspect import inspect

        return inspect
    raise AttributeError(f"module 'diki' has no attribute {name!r}")
