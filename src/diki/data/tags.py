"""Parse an image's labels as people write them: a class, joined tags, a list or a column a tag."""

import ast
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from diki.data.labels import MULTI_LABEL_HINT, TAG_SEPARATORS
from diki.errors import DikiError

_QUOTED = r"""'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*\""""
_WRITTEN_LIST = re.compile(rf"[\[({{](?:{_QUOTED}|np\.str_|None|nan|[\s,()])*[\])}}]")
_CHOICES = re.compile(r'\{\s*"choices":\s*(\[.*\])\s*\}')  # Label Studio's cell of several labels
_OBJECTS = re.compile(r"""\[?\s*\{\s*["'][^"']*["']\s*:""")
_ZEROS = r"([.,]0*)?(e\+?0+)?"  # as spreadsheets and NumPy write whole numbers
_MARK = re.compile(rf"(?P<set>1{_ZEROS}|true|yes|y|x)|0{_ZEROS}|false|no|n|", re.I)


def labels_of(value: Any, where: str, *, multi_label: bool) -> list[str]:
    """Read the labels in a cell or a pair. A missing value gives no label."""
    if getattr(value, "ndim", 0) > 0 and (multi_label or math.prod(value.shape) != 1):
        value = value.tolist()
    if isinstance(value, str) and (choices := _CHOICES.fullmatch(value)):
        value = choices[1]
    if isinstance(value, dict) or (isinstance(value, str) and _OBJECTS.match(value)):
        raise DikiError(
            f"{where} has boxes or other objects for a label. Give the whole image's class as text."
        )
    if isinstance(value, str) and _WRITTEN_LIST.fullmatch(value.strip()):
        written = [_unquoted(each, where) for each in re.findall(_QUOTED, value)]
        value = written if written or multi_label else value
    is_list = isinstance(value, list | tuple | set | frozenset)
    if is_list and not multi_label:
        raise DikiError(
            f"{where} has the labels {value!r}. Give each image one class. {MULTI_LABEL_HINT}"
        )
    if is_list:
        texts = [text_of(each) for each in value]
    elif multi_label:
        texts = TAG_SEPARATORS.split(re.sub(r"^\[(.*)\]$", r"\1", text_of(value)))
    else:
        texts = [text_of(value)]
    texts = [text.strip() for text in texts if text.strip()]
    if len(texts) > 1 and are_marks(texts) and not _can_be_names(texts):
        raise DikiError(
            f"{where} has the labels {value!r}, which name no tag. Give a list of names, or a "
            "table with a column of 0 and 1 for each tag."
        )
    return texts


def text_of(value: Any) -> str:
    value = value.item() if hasattr(value, "item") else value
    return "" if value is None or (isinstance(value, float) and math.isnan(value)) else str(value)


def marked_tags(
    columns: Mapping[str, Sequence[str]], place: Callable[[int], str]
) -> tuple[list[list[str]], list[str]]:
    """Return each row's tags, from the columns of 0 and 1, and the names of the other columns."""
    tags: list[list[str]] = [[] for _ in next(iter(columns.values()), ())]
    others = []
    for name, cells in columns.items():
        marks = [bool(_MARK.fullmatch(cell)) for cell in cells if cell]
        if 2 * sum(marks) < len(marks):
            others.append(name)
            continue
        for row, cell in enumerate(cells):
            if not (mark := _MARK.fullmatch(cell)):
                raise DikiError(f"{place(row)} has {cell!r} under {name!r}. Give a tag 0 or 1.")
            if mark["set"]:
                tags[row].append(name)
    return tags, others


def are_marks(cells: Sequence[str]) -> bool:
    return any(cells) and all(map(_MARK.fullmatch, cells))


def _can_be_names(marks: Sequence[str]) -> bool:
    """Say whether values that look like marks may be tag names, such as 0 and 1 or x and y."""
    return len(set(marks)) == len(marks) and all(len(mark) == 1 for mark in marks)


def _unquoted(text: str, where: str) -> str:
    try:
        written: str = ast.literal_eval(text)
        return written.encode("utf-16", "surrogatepass").decode("utf-16")  # JSON splits emoji
    except (SyntaxError, ValueError) as error:
        raise DikiError(f"{where} has the tag {text}, whose backslash means nothing.") from error
