"""The failures that a user can put right. Each message names the cause and the remedy."""

import errno
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

# torch, its libraries and the loader report a failed allocation in words only.
_SIGNS_OF_NO_MEMORY = (
    "out of memory",
    "allocate memory",
    "not enough memory",  # Windows
    "bad_alloc",
    "alloc_failed",  # cuBLAS and cuDNN
    "can't start new thread",
    "failed to map segment",
)


class DikiError(Exception):
    """Bad input, a damaged bank, or a machine that cannot do the job."""


class UsageError(DikiError, ValueError):
    """A wrong call: an option that is malformed, out of range or at odds with another."""


class NotFoundError(DikiError):
    """A task, class, picture or step that a teacher names, and that is not there."""


class ConflictError(DikiError):
    """A teacher's action that is at odds with what is there, such as a name that is taken."""


class LaterStepsError(ConflictError):
    """An undo of a step that others rest on. `later` has their texts, by their numbers."""

    def __init__(self, message: str, later: dict[int, str]):
        super().__init__(message)
        self.later = later


class IrreversibleError(DikiError):
    """A teacher's action that could not be undone, and so must be asked for as such."""


class QuotaError(DikiError):
    """An upload for which there is no room."""


class UnreadableImageError(DikiError):
    """An image that cannot be decoded."""


class MissingPicturesError(DikiError):
    """A task that cannot be trained, since some of its pictures are not at hand."""

    def __init__(self, cause: str, missing: Sequence[str], remedy: str):
        super().__init__(cause, missing, remedy)
        self.missing = missing

    def __str__(self) -> str:
        cause, missing, remedy = self.args
        return (
            f"{cause} The files of {len(missing):,} are gone or have changed, so nothing was "
            f"written: {listed(missing, 20)}. {remedy}"
        )


class DamagedBankError(DikiError):
    """A file of a bank that cannot be used: cut off, too new, or of another backbone."""


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, OSError) and error.errno:
        return error.errno == errno.ENOMEM
    named = type(error).__name__.endswith("MemoryError")  # torch's is no MemoryError
    said = any(sign in str(error).lower() for sign in _SIGNS_OF_NO_MEMORY)
    return named or (said and not isinstance(error, DikiError))


def listed(names: Sequence[str], most: int = 10) -> str:
    """List names for a message, cut short if they are many."""
    shown = ", ".join(repr(name) for name in names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Turn a failed import into the line that installs what is missing."""
    try:
        yield
    except ImportError as error:
        raise DikiError(
            f"This needs {error.name}, which is not installed. In diki's source folder, run: "
            f'pip install ".[{extra}]" (the extra diki[{extra}])'
        ) from error
