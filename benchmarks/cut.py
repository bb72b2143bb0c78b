"""Cut `mini` and `hard` from the public datasets, once those are on disk.

The samples differ from those behind the manual's figures. README.md says what SOURCES must hold.
"""

import argparse
import csv
import random
import re
import sys
import tempfile
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image, ImageOps

from diki import DikiError
from diki.bench.datasets.mtil import read_mtil
from diki.data.folders import images_below
from diki.data.images import read_picture

SIZES = {
    "mini": {"train": 16, "test": 30},
    "hard": {"train": 16, "test": 30, "pool": 24},
}
SIDE = 224  # the shorter side is cut down to it, except in these:
WHOLE = ("solar", "tiles")
SIGNS = {
    19: "dangerous curve to the left",
    20: "dangerous curve to the right",
    21: "double curve",
    22: "bumpy road",
    28: "children crossing",
    29: "bicycles crossing",
    30: "beware of ice or snow",
    32: "end of all speed and passing limits",
    35: "ahead only",
    41: "end of no passing",
}
PLANKTON = {
    "appendicularian_s_shape": "s-shaped appendicularian",
    "appendicularian_straight": "straight appendicularian",
    "chaetognath_non_sagitta": "non-sagitta chaetognath",
    "chaetognath_sagitta": "sagitta chaetognath",
    "copepod_calanoid": "calanoid copepod",
    "copepod_cyclopoid_oithona": "oithona copepod",
    "detritus_filamentous": "filamentous detritus",
    "diatom_chain_string": "diatom chain string",
    "diatom_chain_tube": "diatom chain tube",
    "fecal_pellet": "fecal pellet",
    "trichodesmium_tuft": "trichodesmium tuft",
    "tunicate_doliolid": "doliolid tunicate",
}
# These are in the order of the datasets' own numbers.
BLOOD = ("neutrophil", "lymphocyte", "monocyte", "eosinophil")
PCB = ("open circuit", "short circuit", "mouse bite", "spur", "spurious copper", "pin hole")
SOLAR = ("functional", "probably functional", "probably defective", "defective")
TILES = ("blowhole", "break", "crack", "free", "uneven")


class Item(NamedTuple):
    image: Any
    label: str
    group: str | None = None  # the sign, board or tile, which must lie in one part alone
    box: tuple[int, int, int, int] | None = None


def mtil(name, root):
    splits, _ = read_mtil(name, root, 42)
    names = [re.sub(r"^(\d) - \w+$", r"\1", it).replace("_", " ") for it in splits.train.classes]
    first = sorted(names, key=str.lower)[:10]
    for part in (splits.train, splits.test):
        for image, target in zip(part.images, part.targets, strict=True):
            if names[target] in first:
                yield Item(image, names[target].replace("/", "-"))


def signs(root):
    for file in images_below(root / "gtsrb"):
        track = re.fullmatch(r"(.+)_\d{5}", file.stem)
        if track and file.parent.name.isdigit() and (label := SIGNS.get(int(file.parent.name))):
            yield Item(file, label, f"{label} {track[1]}")


def steel(root):
    for file in images_below(root / "neu-det"):
        yield Item(file, file.stem.rpartition("_")[0].replace("_", " "))


def blood(root):
    for name in ("Dataset 1", "Dataset 2"):
        for line in (root / f"wbc/Class Labels of {name}.csv").read_text().splitlines()[1:]:
            number, label = map(int, line.split(","))
            if label <= len(BLOOD):  # there are only four of the fifth kind
                yield Item(root / f"wbc/{name}/{number:03}.bmp", BLOOD[label - 1])


def pcb(root):
    for notes in sorted((root / "deeppcb").glob("**/*_not/*.txt")):
        board = Path(str(notes.parent).removesuffix("_not"), f"{notes.stem}_test.jpg")
        for line in notes.read_text().strip().splitlines():
            left, top, right, bottom, label = map(int, line.split())
            x, y = (min(max(mean // 2, 48), 640 - 48) for mean in (left + right, top + bottom))
            yield Item(board, PCB[label - 1], notes.stem, (x - 48, y - 48, x + 48, y + 48))


def plankton(root):
    files = images_below(root / "plankton")
    return (Item(it, PLANKTON[it.parent.name]) for it in files if it.parent.name in PLANKTON)


def seedlings(root):
    return (Item(file, file.parent.name.lower()) for file in images_below(root / "seedlings"))


def solar(root):
    for table in sorted((root / "elpv").rglob("labels.csv"))[:1]:
        for name, chance, _ in map(str.split, table.read_text().splitlines()):
            yield Item(table.parent / name, SOLAR[round(3 * float(chance))])


def tiles(root):
    """One tile is shot at rising exposures, in frames that lie some 20 apart."""
    for kind in TILES:
        files = (root / "magnetic-tiles").glob(f"**/MT_{kind.title()}/Imgs/exp*_num_*.jpg")
        shots = sorted((*map(int, re.findall(r"\d+", it.stem)[::-1]), it) for it in files)
        first, last = 0, (0, float("inf"))
        for frame, exposure, file in shots:
            if frame - last[0] > 200 or exposure <= last[1]:
                first = frame
            last = frame, exposure
            yield Item(file, "no defect" if kind == "free" else kind, f"{kind}-{first}")


MTIL = ["caltech101", "cifar100", "dtd", "eurosat", "flowers", "food", "mnist", "pets", "cars"]
READERS = {
    "mini": {name: partial(mtil, name) for name in MTIL}
    | {"sun": partial(mtil, "sun397"), "signs": signs, "steel": steel},
    "hard": {it.__name__: it for it in (blood, pcb, plankton, seedlings, solar, tiles)},
}


def deal(items, sizes, seed):
    """Give each part its share of every class's groups, and then draw its images from those."""
    draw, groups, by_class = random.Random(seed), defaultdict(list), defaultdict(list)
    for number, item in enumerate(items):
        groups[item.group or number].append(item)
    for group in groups.values():
        by_class[group[0].label].append(group)
    offered = defaultdict(list)
    for label, left in by_class.items():
        draw.shuffle(left)
        count = len(left)
        for part, size in sizes.items():
            taken, images = [], 0
            while left and (len(taken) < count * size / sum(sizes.values()) or images < size):
                taken.append(left.pop())
                images += sum(item.label == label for item in taken[-1])
            for item in (item for group in taken for item in group):
                offered[part, item.label].append(item)
    return {key: draw.sample(its, min(sizes[key[0]], len(its))) for key, its in offered.items()}


def write(task, dealt, folder):
    groups = [("path", "label", "group")]
    for (part, label), items in sorted(dealt.items()):
        (folder / part / label).mkdir(parents=True)
        for number, item in enumerate(items):
            picture = read_picture(item.image, at_least=640).crop(item.box)
            name = f"{part}/{label}/{number:03}.png"
            if min(picture.size) > SIDE and task not in WHOLE:
                picture = ImageOps.cover(picture, (SIDE, SIDE), Image.Resampling.LANCZOS)
                name = name.replace(".png", ".jpg")
            picture.save(folder / name, quality=90)
            if part == "train" and task == "tiles":
                groups.append((name, label, item.group))
    if groups[1:]:
        with (folder / "train-groups.csv").open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows(groups)


def cut(group, task, sources, target, seed):
    """A task's folder appears whole or not at all."""
    dealt = deal(READERS[group][task](sources), SIZES[group], seed)
    if not dealt:
        raise DikiError(f"{sources} has none of its images")
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=target.parent) as draft:
        write(task, dealt, Path(draft, task))
        Path(draft, task).rename(target)
    return sum(map(len, dealt.values()))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sources", type=Path)
    parser.add_argument("data", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    given, failed = parser.parse_args(), 0
    for group, task in ((group, task) for group, its in READERS.items() for task in its):
        target = given.data / group / task
        if target.exists():
            print(f"{target} is there already.")
            continue
        try:
            print(f"{target}: {cut(group, task, given.sources, target, given.seed)} images.")
        except (DikiError, OSError, ValueError) as error:
            failed += 1
            print(f"{task} was not cut: {error}", file=sys.stderr)
    if failed:
        sys.exit(f"{failed} tasks were not cut. See benchmarks/README.md for what each needs.")


if __name__ == "__main__":
    main()
