"""Class names: when two are the same, which ones deserve a warning, and how they are written."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from diki.errors import UsageError, listed

DEFAULT_TEMPLATE = "a photo of a {}."
MAX_CLASSES = 10_000
MAX_LABEL_LENGTH = 500
MULTI_LABEL_HINT = "For several labels an image, learn with --multi-label (multi_label=True)."
TAG_SEPARATORS = re.compile(r"[;|,]")
_NUMBER = re.compile(r"(class|label|category|type|[a-z])?[\W_]*\d[\W\d_]*", re.IGNORECASE)
_WHOLE = re.compile(r"(-?\d+)(?:\.0+(?:e\+0+)?|,00?)")  # as pandas, NumPy and Excel write one


def label_key(label: str) -> str:
    """Make the key by which labels match. Case counts only in a lone letter: `A` is not `a`."""
    plain = unicodedata.normalize("NFKC", label).strip()
    return plain if len(plain) == 1 else folded(label)


def number_key(label: str) -> str:
    """Make a key under which a whole number matches however it is written, as 1 and 1.0 do."""
    return label_key(without_fraction(label))


def without_fraction(text: str) -> str:
    return whole[1] if (whole := _WHOLE.fullmatch(text)) else text


def folded(name: str) -> str:
    """Normalise a name's Unicode, and drop its case and outer spaces."""
    return unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", name).casefold()).strip()


def tidy_label(label: str) -> str:
    return unicodedata.normalize("NFC", label).strip()


def distinct_labels(labels: Iterable[str]) -> tuple[str, ...]:
    """Keep the first spelling of each label, in order, and enforce the limits on labels."""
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
    """Put a class's name or description into the template. An empty one gives no prompt."""
    return name and template.replace("{}", name).replace("_", " ")


def valid_text(text: str) -> str:
    """Spell out the bytes of a file's name that are no Unicode."""
    return text.encode(errors="backslashreplace").decode()


def spreadsheet_text(text: str) -> str:
    """Escape a CSV cell so that a spreadsheet will not run it as a formula."""
    text = valid_text(text)
    return f"'{text}" if text.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r")) else text


def report_prompts(described: Mapping[str, str], template: str, *, are_read: bool) -> list[str]:
    """Warn of prompts that will not help.

    `described` has each class's text by name. `are_read` says whether the backbone reads text.
    """
    if are_read:
        return _report_numbers([*described.values()], template)
    if template == DEFAULT_TEMPLATE and all(name == text for name, text in described.items()):
        return []
    return ["The backbone reads no text, so a template and descriptions change nothing."]


def _report_numbers(descriptions: Sequence[str], template: str) -> list[str]:
    """Warn of names that are numbers, unless a custom template may make them digits or sizes."""
    numbers = [text for text in descriptions if _NUMBER.fullmatch(text)]
    if not numbers or template != DEFAULT_TEMPLATE:
        return []
    return [
        f"The class names {listed(numbers, 3)} are numbers, which tell the model nothing. With "
        "few images it learns better if --descriptions says what each one shows."
    ]


def report_joined_tags(classes: Sequence[str]) -> list[str]:
    """Warn of names that look like joined tags. A comma counts only if classes share a part."""
    parts = {name: {part.strip() for part in TAG_SEPARATORS.split(name)} for name in classes}
    counts = Counter(part for each in parts.values() for part in each)
    joined = [
        name
        for name, each in parts.items()
        if (len(each) > 1 and ("," not in name or max(counts[part] for part in each) > 1))
        or (" " in name and parts.keys() >= {*name.split()})
    ]
    return [
        f"Each of these is learned as one class: {listed(joined, 3)}. {MULTI_LABEL_HINT}"
    ] * bool(joined)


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
