"""The failures that a user can put right. Each message names the cause and the remedy."""

from collections.abc import Sequence


class DikiError(Exception):
    """Bad input, a damaged bank, or a machine that cannot do the job."""


class UsageError(DikiError, ValueError):
    """A wrong call: an option that is malformed, out of range or at odds with another."""


class UnreadableImageError(DikiError):
    """One image that cannot be decoded."""


def listed(names: Sequence[str], most: int = 10) -> str:
    """Names for a message, cut short if they are many."""
    shown = ", ".join(repr(name) for name in names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"
