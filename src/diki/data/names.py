"""What the name of a folder, a file or a column says about the images under it."""

import re
from collections import Counter
from collections.abc import Collection

SPLITS = {
    **dict.fromkeys(("train", "training", "trainval", "trn"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev", "eval", "evaluation"), "val"),
    **dict.fromkeys(("test", "testing", "holdout", "tst"), "test"),
}
PHOTOS = {"photos", "pictures"}  # these may also be a class, beside sketches
_CONTAINERS = PHOTOS | {"data", "dataset", "images", "img", "imgs", "upload"}
_FILLERS = _CONTAINERS | {"image", "set", "split", "jpg", "jpeg", "png", "raw", "all", "list"}
_FILLERS |= {"ids", "files", "names", "labels", "annotations", "groups"}
_DONE = "label|labell?ed|sorted|classified|categori[sz]ed|annotated|assigned|tagged"
_UNLABELLED = re.compile(rf"(?:un|not?|needs)({_DONE})s?|unsup|to(?:do|label|sort|be(?:{_DONE}))")
_LABELS = re.compile(r"label|annot|metadata|classes|truth|split|\bgt\b")
_PARTITIONS = re.compile(r"split|partition|subset|folds?\b")
_MASKS = re.compile(r"\b(mask|gt|seg|segm|segmentation|label|anno|annotation|trimap)s?\b|truth")
_NOTES = re.compile(
    r"\b(readme|licen[cs]e|credit|author|photographer|source|url|camera|note|comment|caption|text"
    r"|description|log|date|time|year|width|height|size|format|duplicate|checksum|sum|md|sha)s?\b"
)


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
    plain = {it: re.sub("yet|pool|images|data|photos", "", "".join(words(it))) for it in names}
    found = {name: match for name in names if (match := _UNLABELLED.fullmatch(plain[name]))}
    others = {word for name in names if name not in found for word in words(name)}
    return {name for name, match in found.items() if match[1] not in others}


def is_series(names: Collection[str]) -> bool:
    """Say whether names differ only by a number or a letter, as `fold1` or `site-a` do."""
    return len({tuple(word for word in words(name) if len(word) > 1) for name in names}) < 2


def says_labels(name: str) -> bool:
    return _says(_LABELS, name) or bool(split_of(name))


def says_split(name: str) -> bool:
    return _says(_PARTITIONS, name)


def says_notes(name: str) -> bool:
    """Say whether a file or a column is named for something that is never a label."""
    return _says(_NOTES, name) and not says_labels(name)


def says_mask(name: str) -> bool:
    return _says(_MASKS, name)


def _says(pattern: re.Pattern[str], name: str) -> bool:
    return bool(pattern.search(" ".join(words(name))))


def _other_words(name: str) -> frozenset[str]:
    return frozenset(words(name)).difference(SPLITS, _FILLERS)
