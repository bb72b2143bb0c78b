"""What the name of a folder, a file or a column says about the images under it."""

import re
from collections import Counter
from collections.abc import Collection

SPLITS = {
    **dict.fromkeys(("train", "training", "trainval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev", "eval", "evaluation"), "val"),
    **dict.fromkeys(("test", "testing", "holdout"), "test"),
}
PHOTOS = {"photos", "pictures"}  # these may also be a class, beside sketches
_CONTAINERS = PHOTOS | {"data", "dataset", "images", "img", "imgs", "upload"}
_FILLERS = _CONTAINERS | {"image", "set", "split", "jpg", "jpeg", "png", "raw", "all"}
_LABELS = re.compile(r"label|annot|metadata|classes|truth|manifest|split|(\b|_)gt\b")
_MASKS = re.compile(r"\b(masks?|gt|seg\w*|labels?|ann|anno\w*|trimaps?|mattes?)\b|truth")
_DONE = "label|labell?ed|sorted|classified|categori[sz]ed|annotated|assigned|tagged"
_UNLABELLED = re.compile(rf"(?:un|not?)({_DONE})|to(?:label|sort|be(?:{_DONE}))")


def words(name: str) -> list[str]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    spaced = re.sub(r"(train|val|test)(set|data|images|imgs|list)", r"\1 \2", spaced)
    return re.findall(r"[^\W\d_]+", spaced)


def split_of(name: str) -> str:
    """Find the split that a name mentions, as `seg_train`, `TrainingSet` and `val2017` do."""
    named = {SPLITS[word] for word in words(name) if word in SPLITS}
    return named.pop() if len(named) == 1 else ""


def splits_among(names: Collection[str]) -> dict[str, str]:
    """Find which names of neighbouring folders stand for splits, and give each one's split.

    `freight_train` and `test_tube` are classes. A name with more in it counts only if the rest says
    nothing, as in `test_set`, or is shared with another split's, as in `seg_train` and `seg_test`.
    """
    named = {name: (split, _other_words(name)) for name in names if (split := split_of(name))}
    sharing = Counter(rest for _, rest in set(named.values()))
    return {name: split for name, (split, rest) in named.items() if not rest or sharing[rest] > 1}


def containers_among(names: Collection[str]) -> list[str]:
    """Pick the names that say only "images are here": `images`, or `skin_images_1` and `_2`.

    `cat_images` and `dog_images` are classes.
    """
    rests = {name: _other_words(name) for name in names if _CONTAINERS.intersection(words(name))}
    sharing = Counter(rests.values())
    return [name for name, rest in rests.items() if not rest or sharing[rest] > 1]


def unlabelled_among(names: Collection[str]) -> set[str]:
    """Pick the names that say "no label yet". Beside `label`, `no_label` is a class of bottles."""
    joined = {name: "".join(w for w in words(name) if w not in _FILLERS) for name in names}
    found = {name: _UNLABELLED.fullmatch(plain) for name, plain in joined.items()}
    return {name for name, it in found.items() if it and it[1] not in joined.values()}


def is_series(names: Collection[str]) -> bool:
    """Say whether names differ only by a number or a letter, as `fold1` or `site-a` do."""
    return len({tuple(word for word in words(name) if len(word) > 1) for name in names}) < 2


def says_labels(name: str) -> bool:
    return bool(_LABELS.search(name.lower()) or split_of(name))


def says_mask(name: str) -> bool:
    return bool(_MASKS.search(" ".join(words(name))))


def _other_words(name: str) -> frozenset[str]:
    return frozenset(words(name)).difference(SPLITS, _FILLERS)
