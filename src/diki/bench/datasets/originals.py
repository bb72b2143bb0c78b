"""Datasets as their authors publish them, for when CoOp's split file is missing.

Class names follow CoOp's. The splits are seeded draws by its rules, so they are not its splits.
"""

import json
from dataclasses import replace
from pathlib import Path

from diki.bench.datasets.lists import lines
from diki.bench.datasets.splits import Splits, numbered, three_ways, with_validation
from diki.data.reading import ReadOptions
from diki.data.sources import read_labelled

_CALTECH_DROPPED = ("BACKGROUND_Google", "Faces_easy")
_RENAMED = {
    "airplanes": "airplane",
    "Faces": "face",
    "Leopards": "leopard",
    "Motorbikes": "motorbike",
    "AnnualCrop": "Annual Crop Land",
    "HerbaceousVegetation": "Herbaceous Vegetation Land",
    "Highway": "Highway or Road",
    "Industrial": "Industrial Buildings",
    "Pasture": "Pasture Land",
    "PermanentCrop": "Permanent Crop Land",
    "Residential": "Residential Buildings",
    "SeaLake": "Sea or Lake",
}


def read_folders(images: Path, seed: int) -> Splits:
    """Caltech101, DTD, EuroSAT and Food-101."""
    data = read_labelled(images, options=ReadOptions("class-folders"))
    data = data.with_classes(sorted(name for name in data.classes if name not in _CALTECH_DROPPED))
    classes = tuple(_RENAMED.get(name, name) for name in data.classes)
    return three_ways(replace(data, classes=classes), seed)


def read_flowers(folder: Path, seed: int) -> Splits:
    from scipy.io import loadmat

    names = json.loads((folder / "cat_to_name.json").read_bytes())
    with (folder / "imagelabels.mat").open("rb") as file:
        labels = loadmat(file)["labels"].ravel().tolist()
    classes = [names[str(number)] for number in range(1, len(names) + 1)]
    rows = ((folder / f"jpg/image_{n:05}.jpg", label - 1) for n, label in enumerate(labels, 1))
    return three_ways(numbered(str(folder), rows, classes), seed)


def read_pets(folder: Path, seed: int) -> Splits:
    parts = [
        [line.split()[:2] for line in lines(folder / "annotations" / name)]
        for name in ("trainval.txt", "test.txt")
    ]
    names = {int(label): stem.rsplit("_", 1)[0].lower() for stem, label in parts[0]}
    classes = [names[number] for number in range(1, len(names) + 1)]
    train, test = (
        numbered(str(folder), ((folder / f"images/{s}.jpg", int(n) - 1) for s, n in part), classes)
        for part in parts
    )
    return with_validation(train, test, seed)


def read_cars(folder: Path, seed: int) -> Splits:
    from scipy.io import loadmat

    with (folder / "devkit/cars_meta.mat").open("rb") as file:
        names = [name.rsplit(" ", 1) for name in loadmat(file, squeeze_me=True)["class_names"]]
    classes = [f"{year} {model}" for model, year in names]
    parts = []
    for images, listing in (
        ("cars_train", "devkit/cars_train_annos.mat"),
        ("cars_test", "cars_test_annos_withlabels.mat"),
    ):
        with (folder / listing).open("rb") as file:
            saved = loadmat(file, squeeze_me=True)["annotations"]
        rows = ((folder / images / row["fname"], row["class"] - 1) for row in saved)
        parts.append(numbered(str(folder), rows, classes))
    return with_validation(parts[0], parts[1], seed)


def read_sun397(folder: Path, seed: int) -> Splits:
    listed = lines(folder / "ClassName.txt")  # such as /c/church/indoor
    numbers = {name: number for number, name in enumerate(listed)}
    classes = [" ".join(reversed(name.split("/")[2:])) for name in listed]
    parts = []
    for listing in ("Training_01.txt", "Testing_01.txt"):
        paths = lines(folder / listing)
        rows = ((folder / f"SUN397{path}", numbers[path.rsplit("/", 1)[0]]) for path in paths)
        parts.append(numbered(str(folder), rows, classes))
    return with_validation(parts[0], parts[1], seed)
