"""The names that people give to the training, validation and test parts of a set."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TypeVar

from diki.errors import DikiError

T = TypeVar("T")
PLAIN_SPLIT_NAMES = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "dev": "val",
    "test": "test",
    "testing": "test",
}
_WORDS = PLAIN_SPLIT_NAMES | {"trainval": "train", "eval": "val", "evaluation": "val"}
_CONTAINERS = {"data", "dataset", "images", "img", "imgs", "photos", "pictures", "upload"}
_FILLERS = _CONTAINERS | {"image", "set", "split"}


def split_of(name: str) -> str | None:
    """Find the split that a name mentions, as `seg_train`, `TrainingSet` and `val2017` do."""
    named = {_WORDS[word] for word in _words(name) if word in _WORDS}
    return named.pop() if len(named) == 1 else None


def splits_among(names: Sequence[str]) -> dict[str, str]:
    """Find which names of neighbouring folders stand for splits, and give each one's split.

    `freight_train` and `test_tube` are classes. A name with more in it counts only if the rest says
    nothing, as in `test_set`, or is shared with another split's, as in `seg_train` and `seg_test`.
    """
    named = {name: split for name in names if (split := split_of(name))}
    rests = {name: _other_words(name) for name in named}
    sharing = Counter(rest for rest, _ in {(rests[name], named[name]) for name in named})
    return {name: named[name] for name in named if not rests[name] or sharing[rests[name]] > 1}


def by_split(source: str, parts: Mapping[str, T], hint: str = "") -> dict[str, T]:
    """Rename the keys of `parts` to train, val and test. A lone empty key means no splits."""
    known = {split_of(str(name)) or "": part for name, part in parts.items()}
    if list(parts) != [""] and ("" in known or len(known) < len(parts)):
        raise DikiError(
            f"{source} has the splits {list(parts)}. Call them train, val and test, once each."
            + hint
        )
    return known


def containers_among(names: Sequence[str]) -> set[str]:
    """Pick the names that say only "images are here": `images`, or `skin_images_1` and `_2`.

    `cat_images` and `dog_images` are classes.
    """
    rests = {name: _other_words(name) for name in names if not _CONTAINERS.isdisjoint(_words(name))}
    sharing = Counter(rests.values())
    return {name for name, rest in rests.items() if not rest or sharing[rest] > 1}


def is_one_word(name: str) -> bool:
    return name.lower() in _WORDS


def _other_words(name: str) -> frozenset[str]:
    return frozenset(_words(name)).difference(_WORDS, _FILLERS)


def _words(name: str) -> list[str]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    return re.findall(
        r"[^\W\d_]+", re.sub(r"(train|val|test)(set|data|images|imgs)", r"\1 \2", spaced)
    )
