"""The header of a task file, which is read without torch."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from diki.errors import DamagedBankError

FORMAT = 1
HEADER_KEY = "diki"


def check_format(version: Any, file: Path) -> None:
    if version > FORMAT:
        raise DamagedBankError(
            f"{file} has format version {version}, and this diki reads up to {FORMAT}. "
            "Upgrade diki."
        )


@contextmanager
def opened(file: Path) -> Iterator[tuple[dict[str, Any], Any]]:
    """The header and the open tensors. Whatever is amiss in either is reported as damage."""
    try:
        with safe_open(file, "numpy") as tensors:
            header = json.loads(tensors.metadata()[HEADER_KEY])
            check_format(header["format"], file)
            yield header, tensors
    except FileNotFoundError:
        if not file.exists():
            raise
        raise DamagedBankError(f"Cannot read {file}. Check its permissions.") from None
    except (SafetensorError, OSError, LookupError, TypeError, ValueError) as error:
        raise DamagedBankError(
            f"{file} is cut off, damaged or not a task ({error}). Copy it again, learn it again "
            "with --replace, or delete it with `diki remove`."
        ) from error
