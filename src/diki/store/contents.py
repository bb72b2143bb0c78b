"""A task file's header and tensors, checked, and in the terms of the newest format.

No torch is imported here, so that listing a bank stays quick.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from diki.errors import DamagedBankError
from diki.store import format1, format2
from diki.store.format2 import Arrays, Header

if TYPE_CHECKING:
    from diki.backbone.model import Backbone

FORMAT = 3
HEADER_KEY = "diki"


def check_format(version: Any, file: Path) -> None:
    if version > FORMAT:
        raise DamagedBankError(
            f"{file} has format version {version}, and this diki reads up to {FORMAT}. "
            "Upgrade diki."
        )


def read_contents(
    file: Path, *, examples: bool, backbone: "Backbone | None" = None
) -> tuple[Header, Arrays]:
    """The examples, which are most of a file, are read only if asked for.

    Format 1 left some constants to the backbone. Without one, they come out as 0.
    """
    with naming_damage(file), safe_open(file, "numpy", backend="pread") as opened:
        header = json.loads(opened.metadata()[HEADER_KEY])
        check_format(header["format"], file)
        if header["format"] == 1:
            header, arrays = format1.read(header, opened, backbone)
        else:
            header, arrays = format2.read(header, opened, examples=examples)
        if header["format"] < 3:
            header["preprocessing"] |= {"levels": None, "verbatim": True}
        return header, arrays


def examples_checksum(file: Path) -> str | None:
    """From the header alone. It is "0" without examples, and None if it cannot be read."""
    with suppress(DamagedBankError, FileNotFoundError), naming_damage(file):
        with safe_open(file, "numpy") as opened:
            header = json.loads(opened.metadata()[HEADER_KEY])
        checksum = header.get("checksums", {}).get("examples", "0")
        return f"{int(checksum, 16):x}"
    return None


@contextmanager
def naming_damage(file: Path) -> Iterator[None]:
    """Whatever is amiss in a header or a tensor is reported as damage to the file."""
    try:
        yield
    except FileNotFoundError:
        if not file.exists():
            raise
        raise DamagedBankError(f"Cannot read {file}. Check its permissions.") from None
    except (SafetensorError, OSError, LookupError, TypeError, ValueError, AttributeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise DamagedBankError(
            f"{file} is cut off, damaged or not a task ({cause}). Copy it again, learn it again "
            "with --replace, or delete it with `diki remove`."
        ) from error
