"""Class names: when two are the same, how long they may be, and how they are written out."""

import unicodedata
from collections.abc import Iterable

from diki.errors import UsageError

DEFAULT_TEMPLATE = "a photo of a {}."
MAX_CLASSES = 10_000
MAX_LABEL_LENGTH = 500


def label_key(label: str) -> str:
    """Labels match as `folded` has them, but case counts in a lone letter: `A` is not `a`."""
    plain = unicodedata.normalize("NFKC", label).strip()
    return plain if len(plain) == 1 else folded(label)


def folded(name: str) -> str:
    """The name after Unicode normalisation, without case and outer spaces."""
    return unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", name).casefold()).strip()


def tidy_label(label: str) -> str:
    return unicodedata.normalize("NFC", label).strip()


def distinct_labels(labels: Iterable[str]) -> tuple[str, ...]:
    """The first spelling of each label, in order, within the limits."""
    spellings: dict[str, str] = {}
    for label in labels:
        _check_label(label)
        spellings.setdefault(label_key(label), label)
        if len(spellings) > MAX_CLASSES:
            raise UsageError(
                f"There are more than {MAX_CLASSES:,} labels, which is the limit. "
                "Split them into several tasks or questions."
            )
    return tuple(spellings.values())


def check_template(template: str) -> None:
    if "{}" not in template:
        raise UsageError(
            f"The template {template!r} has no {{}} for the class name. "
            f"Write it like {DEFAULT_TEMPLATE!r}."
        )


def prompt(template: str, name: str) -> str:
    """A class with an empty description has no prompt."""
    return name and template.replace("{}", name).replace("_", " ")


def spreadsheet_text(text: str) -> str:
    """A CSV cell that a spreadsheet will not run as a formula."""
    text = text.encode(errors="backslashreplace").decode()  # a file name may be invalid Unicode
    return f"'{text}" if text.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r")) else text


def _check_label(label: str) -> None:
    if not isinstance(label, str) or not label.strip():
        raise UsageError(f"{label!r} is no label. Give each label as text that is not empty.")
    if len(label) > MAX_LABEL_LENGTH:
        raise UsageError(
            f"The label {label[:40]!r}… has {len(label):,} characters, and the limit is "
            f"{MAX_LABEL_LENGTH}. Shorten it."
        )
    if any(unicodedata.category(character) == "Cs" for character in label):
        raise UsageError(f"The label {label!r} is not valid Unicode. Rename it in UTF-8.")
