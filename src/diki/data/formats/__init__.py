"""The formats of labelled sets. Each reader says whether a source is its own."""

from pathlib import Path

from diki.data.formats.folders import LAYOUTS
from diki.data.formats.records import JSON_LINES, JSON_READERS, read_json, read_parquet
from diki.data.formats.text import IsData, read_delimited, read_workbook
from diki.data.tables import Headers, Table
from diki.errors import DikiError

FORMATS = (*LAYOUTS, *JSON_READERS)
_JSON = (".json", ".labels", *JSON_LINES)
_MARKUP = (".xml", ".yaml", ".yml")
PROSE = (".txt", ".lst", ".list", ".dat", *_MARKUP)  # most of these are no table at all
_WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
BINARY = (".mat", ".pkl", ".pickle", ".feather", ".arrow", ".numbers", ".db", ".sqlite", ".npy")
LABEL_SUFFIXES = (".csv", ".tsv", ".parquet", *_JSON, *PROSE, *_WORKBOOKS, *BINARY)


def read_table(file: Path, headers: Headers, is_data: IsData) -> Table:
    """Read a file's cells. `headers` and `is_data` help to find where a table in text starts."""
    suffix = file.suffix.lower()
    if suffix in _MARKUP + BINARY:
        raise DikiError(f"{file} is in a format that diki does not read. Save it as “CSV UTF-8”.")
    try:
        if suffix in (*_JSON, ".parquet"):
            return read_json(file) if suffix in _JSON else read_parquet(file)
        return (read_workbook if suffix in _WORKBOOKS else read_delimited)(file, headers, is_data)
    except MemoryError:
        pass  # leaving this block frees the exception, and with it all that was read
    raise DikiError(f"There is not enough memory to read {file}. Keep fewer rows or columns.")
