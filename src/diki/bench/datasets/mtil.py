"""Reading one of the 11 datasets, and checking it against the published one."""

import errno
from collections.abc import Callable
from pathlib import Path

from diki.bench.datasets import arrays, lists, originals
from diki.bench.datasets.catalogue import CATALOGUE, SPLIT_FILES, Dataset
from diki.bench.datasets.splits import Splits
from diki.errors import DikiError, UsageError

_READERS: dict[str, Callable[[Path, int], Splits]] = {
    "aircraft": lists.read_aircraft,
    "cifar100": arrays.read_cifar100,
    "mnist": arrays.read_mnist,
    "flowers": originals.read_flowers,
    "pets": originals.read_pets,
    "cars": originals.read_cars,
    "sun397": originals.read_sun397,
}
_ROUNDING = 5  # MNIST's 80/20 rule rounds in each class


def read_mtil(name: str, root: Path, seed: int) -> tuple[Splits, list[str]]:
    """The splits, and each way in which they differ from the published ones."""
    if name not in CATALOGUE:
        raise UsageError(f"There is no dataset {name!r}. Use one of: {', '.join(CATALOGUE)}.")
    dataset = CATALOGUE[name]
    folder = root / dataset.folder
    split_file = folder / dataset.split_file if dataset.split_file else None
    differences = []
    try:
        if split_file and split_file.exists():
            splits = lists.read_split_file(split_file, folder / dataset.images)
        else:
            splits = _read_original(name, folder, seed)
            if split_file:
                differences.append(f"{split_file} is missing (see {SPLIT_FILES}); a draw stands in")
    except OSError as error:
        also = f" Also get {split_file} (see {SPLIT_FILES})." if split_file else ""
        raise DikiError(f"{error.filename} is missing. {where_to_get(name)}{also}") from error
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise DikiError(
            f"The files in {folder} are damaged or of another form ({error}). {where_to_get(name)}"
        ) from error
    return splits, differences + _miscounts(name, dataset, splits)


def where_to_get(name: str) -> str:
    return f"Get {CATALOGUE[name].source}."


def _read_original(name: str, folder: Path, seed: int) -> Splits:
    images = folder / CATALOGUE[name].images
    if name in _READERS and folder.is_dir():
        return _READERS[name](folder, seed)
    if not images.is_dir():
        raise FileNotFoundError(errno.ENOENT, "missing", str(images))
    return originals.read_folders(images, seed)


def _miscounts(name: str, dataset: Dataset, splits: Splits) -> list[str]:
    found = []
    if len(splits.train.classes) != dataset.classes:
        found.append(f"it has {len(splits.train.classes)} classes, not {dataset.classes}")
    slack = _ROUNDING if name == "mnist" else 0
    for part, data, size in zip(Splits._fields, splits, dataset.sizes, strict=True):
        if abs(len(data or ()) - size) > slack:
            found.append(f"{part} has {len(data or ()):,} images, not {size:,}")
    return found
