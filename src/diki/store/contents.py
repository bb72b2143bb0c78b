"""A task file as a header and arrays: how they lie in the file, and their checksums.

No torch is imported here, so that listing a bank stays quick.
"""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash
from safetensors import SafetensorError, safe_open

from diki.errors import DamagedBankError
from diki.store import migrate
from diki.store.migrate import Arrays, Header

FORMAT = 3
SUFFIX = ".safetensors"
COPY_OF = "copy_of"  # in the header of a copy for sharing, the version that it answers as
EXAMPLES = "examples."  # the names of the arrays that no prediction reads start so
_HEADER_KEY = "diki"
_DTYPES = {
    "int64": "I64",
    "float32": "F32",
    "float16": "F16",
    "int8": "I8",
    "uint8": "U8",
    "bool": "BOOL",
}


def check_format(version: Any, file: Path) -> None:
    if version > FORMAT:
        raise DamagedBankError(
            f"{file} has format version {version}, and this diki reads up to {FORMAT}. "
            "Upgrade diki."
        )


def read_header(file: Path) -> Header:
    """Read a file's header alone, and check no checksum."""
    with naming_damage(file), safe_open(file, "numpy") as opened:
        return _header(opened, file)


def _header(opened: Any, file: Path) -> Header:
    header: Header = json.loads(opened.metadata()[_HEADER_KEY])
    check_format(header["format"], file)
    return header


def read_contents(file: Path, *, examples: bool) -> tuple[Header, Arrays]:
    """Read and check a file. The examples, which are most of it, are read only if asked for."""
    with naming_damage(file), safe_open(file, "numpy", backend="pread") as opened:
        header = _header(opened, file)
        names = [
            name
            for name in opened.offset_keys()
            if examples or not name.startswith(EXAMPLES) or migrate.answers_need(header, name)
        ]
        arrays = {name: opened.get_tensor(name) for name in names}
        if migrate.checked_without_checksums(header, arrays):
            return header, arrays
        found = checksums(header, arrays)
        for section in ("model", "examples") if examples else ("model",):
            if header["checksums"].get(section) != found.get(section):
                raise ValueError(f"the checksum of its {section} does not match")
        return header, arrays


def file_pieces(header: Header, arrays: Arrays) -> list[bytes | memoryview]:
    """Lay out a safetensors file, as views of the arrays.

    The library would either copy gigabytes of examples twice, or write a temporary file of its
    own, which a kill leaves behind.
    """
    names = sorted(arrays, key=lambda name: ([*_DTYPES].index(arrays[name].dtype.name), name))
    table: Header = {"__metadata__": {_HEADER_KEY: json.dumps(header)}}
    end = 0
    for name in names:
        array = arrays[name]
        start, end = end, end + array.nbytes
        kind = _DTYPES[array.dtype.name]
        table[name] = {"dtype": kind, "shape": array.shape, "data_offsets": [start, end]}
    text = json.dumps(table, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    views = (arrays[name].reshape(-1).view(np.uint8).data for name in names)
    return [len(text).to_bytes(8, "little"), text, *views]


def checksums(header: Header, arrays: Arrays) -> dict[str, str]:
    """Hash the header with all that answering reads, and the examples apart."""
    signed = {key: value for key, value in header.items() if key != "checksums"}
    digests = {"model": xxhash.xxh3_128(json.dumps(signed).encode())}
    for name, array in sorted(arrays.items()):
        section = "examples" if name.startswith(EXAMPLES) else "model"
        digest = digests.setdefault(section, xxhash.xxh3_128())
        digest.update(f"{name} {array.dtype} {list(array.shape)}".encode())
        digest.update(array.reshape(-1).view(np.uint8).data)
    return {section: digest.hexdigest() for section, digest in digests.items()}


def version_in(header: Header, arrays: Arrays) -> str:
    """Name a task by all that answering reads. The letter keeps it text in a spreadsheet."""
    found = header.get("checksums") or checksums(header, arrays)
    return header.get(COPY_OF) or f"v{found['model'][:12]}"


def version_of(file: Path) -> str | None:
    """Name a file in a history, where a copy for sharing is not its task. A bad file gives None."""
    with suppress(DamagedBankError, FileNotFoundError), naming_damage(file):
        header = read_header(file)
        found = (header, {}) if "checksums" in header else read_contents(file, examples=False)
        header.pop(COPY_OF, None)
        if re.fullmatch("v[0-9a-f]{12}", version := version_in(*found)):  # it will name a file
            return version
    return None


def view_in(file: Path) -> Header:
    """Read how a task reads images. Digests compare only under one view."""
    with naming_damage(file):
        return migrate.preprocessing_of(read_header(file))


class Learned(NamedTuple):
    """The images that a task knows."""

    digests: set[int]
    examples: set[int]  # those of them that it can still be fitted to


def pictures_in(file: Path) -> Learned:
    with naming_damage(file), safe_open(file, "numpy") as opened:
        digests, examples = (
            set(opened.get_tensor(name).tolist() if name in opened.offset_keys() else ())
            for name in ("digests", f"{EXAMPLES}digests")
        )
        return Learned(digests | examples, examples)


def examples_checksum(file: Path) -> str | None:
    """Read the checksum from the header. It is "0" without examples, and None for a bad file."""
    with suppress(DamagedBankError, FileNotFoundError), naming_damage(file):
        checksum = read_header(file).get("checksums", {}).get("examples", "0")
        return f"{int(checksum, 16):x}"
    return None


@contextmanager
def naming_damage(file: Path) -> Iterator[None]:
    """Whatever is amiss in a header or a tensor is reported as damage to the file."""
    try:
        yield
    except FileNotFoundError:
        if not file.exists() or os.access(file, os.R_OK):  # gone, and perhaps written anew
            raise
        raise DamagedBankError(f"Cannot read {file}. Check its permissions.") from None
    except (SafetensorError, OSError, LookupError, TypeError, ValueError, AttributeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise DamagedBankError(
            f"{file} is cut off, damaged or not a task ({cause}). Copy it again, learn it again "
            "with --replace, or delete it with `diki remove`."
        ) from error
