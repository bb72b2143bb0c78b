"""Parse an image's labels as people write them: a class, joined tags, a list or a column a tag."""

import ast
import math
import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from diki.data.labels import MULTI_LABEL_HINT, TAG_SEPARATORS, label_key
from diki.errors import DikiError

_QUOTED = r"""'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*\""""
_WRITTEN_LIST = re.compile(rf"[\[({{](?:{_QUOTED}|np\.str_|None|nan|[\s,()])*[\])}}]")
_CHOICES = re.compile(r"""\{\s*["']choices["']:\s*(\[.*\])\s*\}""")  # as Label Studio writes
_OBJECTS = re.compile(r"""\[?\s*\{\s*["'][^"']*["']\s*:""")
_ZEROS = r"([.,]0*)?(e\+?0+)?"  # as spreadsheets and NumPy write whole numbers
_MARK = re.compile(rf"(?P<set>1{_ZEROS}|true|yes|y|x)|0{_ZEROS}|false|no|n|nan|na|", re.I)
_UNSURE = re.compile(rf"[-−]1{_ZEROS}|0[.,]50*|\?+|u|un(sure|certain|known)|maybe", re.I)


def labels_of(value: Any, where: str, *, multi_label: bool) -> tuple[str, ...]:
    """Read the labels in a cell or a pair. A missing value gives no label."""
    if getattr(value, "ndim", 0) > 0 and (multi_label or math.prod(value.shape) != 1):
        value = value.tolist()
    if not isinstance(value, list | tuple | set | frozenset):
        value = _text(value)
        value = choices[1] if (choices := _CHOICES.fullmatch(value)) else value
        if _WRITTEN_LIST.fullmatch(value):
            written = [_unquoted(each, where) for each in re.findall(_QUOTED, value)]
            value = written if written or multi_label else value
    if _OBJECTS.match(str(value)):
        raise DikiError(
            f"{where} has boxes or other objects for a label. Give the whole image's class as text."
        )
    if isinstance(value, str) and multi_label:
        value = TAG_SEPARATORS.split(re.sub(r"^\[(.*)\]$", r"\1", value))
    texts = tuple(filter(None, map(_text, [value] if isinstance(value, str) else value)))
    if len(texts) > 1 and not multi_label:
        raise DikiError(
            f"{where} has the labels {value!r}. Give each image one class. {MULTI_LABEL_HINT}"
        )
    can_be_names = len(set(texts)) == len(texts) and all(len(text) == 1 for text in texts)
    if len(texts) > 1 and are_marks(texts) and not can_be_names:  # as 0 and 1, or x and y, can
        raise DikiError(
            f"{where} has the labels {value!r}, which name no tag. Give a list of names, or a "
            "table with a column of 0 and 1 for each tag."
        )
    return texts


def spaces_part_tags(cells: Collection[str], taught: Collection[str], source: str) -> bool:
    """Say whether spaces part the tags in some distinct cells, which have no other separator."""
    phrases = [cell.split() for cell in cells if " " in cell and label_key(cell) not in taught]
    alone, words = {*taught, *map(label_key, cells)}, {it for each in phrases for it in each}
    if any("_" in word for word in words) or all(
        label_key(word) in alone or word.isdigit() for word in words
    ):
        return True
    counts = Counter(word for cell in cells for word in set(cell.split()))
    for phrase in phrases:
        if all(counts[word] > 1 for word in phrase):
            raise DikiError(
                f"{source} has {' '.join(phrase)!r}, which may be one tag or several. Join an "
                "image's tags by semicolons, or end a lone tag with one."
            )
    return False


def marked_tags(
    columns: Mapping[str, Sequence[str]], source: str, place: Callable[[int], str]
) -> dict[str, list[bool]]:
    """Find the columns of 0 and 1, and whether each row is marked in them."""
    marked, faults = {}, []
    for name, cells in columns.items():
        odd = [cell for cell in cells if not _MARK.fullmatch(cell)]
        strange = [cell for cell in odd if not _UNSURE.fullmatch(cell)]
        usual = sum(map(bool, cells)) - len(strange)
        if not odd:
            marked[name] = list(map(is_marked, cells))
        elif usual >= len(strange) or (usual and len(set(strange)) == 1):
            first = place(cells.index(odd[0])).removeprefix(f"{source}, ")
            faults.append(f"{name!r} ({len(odd)}, such as {odd[0]!r} in {first})")
    if faults:
        raise DikiError(
            f"{source} has marks that are neither yes nor no, in {', '.join(faults)}. Replace "
            "them by 0 or 1, or remove their rows. Delete a column that is no tag."
        )
    return marked


def are_marks(cells: Sequence[str]) -> bool:
    return any(cells) and all(map(_MARK.fullmatch, cells))


def may_be_marks(cells: Sequence[str]) -> bool:
    return are_marks([cell for cell in cells if not _UNSURE.fullmatch(cell)])


def is_marked(cell: str) -> bool:
    return bool((mark := _MARK.fullmatch(cell)) and mark["set"])


def _text(value: Any) -> str:
    value = value.item() if hasattr(value, "item") else value
    return "" if value is None or value != value else str(value).strip()


def _unquoted(text: str, where: str) -> str:
    try:
        written: str = ast.literal_eval(text)
        return written.encode("utf-16", "surrogatepass").decode("utf-16")  # JSON splits emoji
    except (SyntaxError, ValueError) as error:
        raise DikiError(f"{where} has the tag {text}, whose backslash means nothing.") from error
