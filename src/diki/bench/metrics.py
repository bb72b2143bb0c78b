"""Summaries of an accuracy matrix A, where A[i][j] is the accuracy on task j after task i."""

from collections.abc import Sequence
from statistics import fmean, stdev

Matrix = Sequence[Sequence[float | None]]  # None where a protocol does not test


def summarise(matrix: Matrix) -> dict[str, float | None]:
    """Transfer, Avg and Last (Zheng et al., ZSCL), and forgetting (Wang et al., L2P).

    Transfer takes each column's mean above the diagonal first, so every task counts the same.
    Forgetting is the mean fall from a task's best accuracy, once learned, to its last.
    """
    columns = list(zip(*matrix, strict=True))
    before = [_mean(column[:task]) for task, column in enumerate(columns)]
    falls = [
        max(column[task:]) - column[-1] for task, column in enumerate(columns[: len(matrix) - 1])
    ]
    return {
        "transfer": _mean(before),
        "avg": _mean([cell for row in matrix for cell in row]),
        "last": _mean(matrix[-1]),
        "forgetting": _mean(falls),
    }


def spread(values: Sequence[float | None]) -> dict[str, float | None]:
    """The mean over seeds and, if there are several, the sample standard deviation."""
    present = [value for value in values if value is not None]
    return {"mean": _mean(present), "std": stdev(present) if len(present) > 1 else None}


def _mean(values: Sequence[float | None]) -> float | None:
    present = [value for value in values if value is not None]
    return fmean(present) if present else None
