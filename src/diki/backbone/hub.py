"""Fetch a model's files from the Hugging Face hub or its cache, and explain any failure.

Files are asked for by name, because a mirror of the hub may not list them.
"""

import errno
import os
from collections.abc import Iterator
from http import HTTPStatus
from pathlib import Path

from diki.errors import DikiError

_NO_SPACE = (errno.ENOSPC, errno.EDQUOT)
_NO_ACCESS = (errno.EACCES, errno.EPERM, errno.EROFS)


def cached_folder(name: str, revision: str | None) -> Path | None:
    """Find the folder in which the cache keeps a model, however little of it is there."""
    from huggingface_hub import try_to_load_from_cache

    try:
        found = try_to_load_from_cache(name, "config.json", revision=revision)
    except ValueError:  # not the form of a hub id; the download says so
        return None
    return Path(found).parent if isinstance(found, str) else None


def fetch(name: str, revision: str | None, file: str, *, if_absent: str = "") -> Path | None:
    """Fetch one file. A missing one gives None, or an error that ends with `if_absent` if given."""
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(name, file, revision=revision))
    except Exception as error:  # the hub's errors and its HTTP client's share no base class
        answer = getattr(error.__cause__ or error, "response", None)
        is_absent = answer is not None and answer.status_code == HTTPStatus.NOT_FOUND
        if not is_absent or isinstance(error, errors.RepositoryNotFoundError):
            raise DikiError(_explain(name, error)) from error
        if not if_absent:
            return None
        problem = f"{name} has no {file}."
        if not isinstance(error, errors.RemoteEntryNotFoundError):  # a mirror's 404 is ambiguous
            problem = f"{name} is not cached, and there is no such model, or it has no {file}."
        raise DikiError(f"The backbone {problem} {if_absent}") from error


def _explain(name: str, error: BaseException) -> str:
    from huggingface_hub import constants, errors

    cache = constants.HF_HUB_CACHE
    for cause in _causes(error):
        number = cause.errno if isinstance(cause, OSError) and cause.errno else None
        if isinstance(cause, errors.GatedRepoError):
            return (
                f"The backbone {name} is gated. Accept its terms on its page at the hub, and log "
                "in with `hf auth login` or set HF_TOKEN."
            )
        if isinstance(cause, errors.RepositoryNotFoundError | errors.HFValidationError):
            return (
                f"The backbone {name} is no folder, and the hub has no such model. Check its name. "
                "If it is private, log in with `hf auth login` or set HF_TOKEN."
            )
        if number in _NO_SPACE or os.strerror(errno.ENOSPC) in str(cause):  # Xet gives only words
            return (
                f"The disk is full, so the backbone {name} could not be saved in {cache}. Free "
                "some space there, or set HF_HOME to a folder on a larger disk."
            )
        if number in _NO_ACCESS and getattr(cause, "filename", None):
            return (
                f"The backbone {name} could not be saved in {cache} ({os.strerror(number)}). Set "
                "HF_HOME to a folder that you may write to."
            )
    answer = getattr(error.__cause__ or error, "response", None)
    reason = type(error).__name__ if answer is None else f"the hub answered {answer.status_code}"
    return (
        f"The backbone {name} is not cached in full and could not be downloaded ({reason}). Check "
        "its name, go online once (with HF_HUB_OFFLINE unset), or give --backbone a local folder."
    )


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__
