"""What users and their tools say about which images belong together."""

import re
from pathlib import PurePath

import xxhash
from torch import Tensor

from diki.data.labels import folded
from diki.data.origins import Origins

_EXPORTED = re.compile(r"(.+)\.rf\.[0-9A-Za-z]+(\.\w+)?")


def group_number(name: str) -> int:
    """A hash, since a group's name may be a patient's. An image in no group has 0."""
    key = folded(name).encode(errors="backslashreplace")
    return xxhash.xxh3_64_intdigest(key) >> 1 if key else 0


def once_each(groups: Tensor) -> Tensor:
    """Weights under which the images of one group count as one."""
    _, positions, sizes = groups.unique(return_inverse=True, return_counts=True)
    return 1 / sizes[positions]


def stated_group(number: int, origins: Origins, labels: object, digest: int) -> int:
    """An image's group as far as it is known without features: the user's, a name's, or its own."""
    return number or next((group_number(f"{labels} {name}") for name in originals(origins)), digest)


def originals(origins: Origins) -> list[str]:
    """Roboflow names each augmented copy `NAME.rf.HASH`. These are the NAMEs among `origins`.

    Files of two classes often had one name, such as `001`, so it counts only within a class.
    """
    return [found[1] for it in origins if (found := _EXPORTED.fullmatch(PurePath(it.name).name))]
