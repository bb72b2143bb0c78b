"""A random set, written in any format and spelling, reads back as itself or is refused."""

import csv
import io
import json
import random
from collections import Counter, defaultdict
from typing import NamedTuple

import pandas as pd
import pytest
from drawn_sets import picture, write

from diki import DikiError
from diki.data.reading import ReadOptions
from diki.data.sources import SplitReader

CLASSES = [
    ["cat", "dog", "sea lion", "café", "猫", "a-b", "C++"],
    ["mask", "no mask", "test", "bus", "label", "none", "unknown", "ground truth", "valid"],
    ["train", "tram", "photos", "class", "image", "x", "y"],
    ["0", "1", "2", "10"],
    ["grade 1", "grade 2", "grade 3"],
]
SPLITS = {
    "train": ["train", "Training", "TRAIN", "train_set"],
    "val": ["val", "valid", "Validation", "dev"],
    "test": ["test", "Testing", "TEST", "test_data"],
}
STEMS = ["{}", "img_{:03}", "IMG {} (copy)", "é{}", "train_{}", "a.b.{}"]
CLUTTER = [
    {"README.txt": "Photos, as taken.\nSee the paper; it has more."},
    {".DS_Store": "x", "Thumbs.db": "x"},
    {"info.json": {"version": 1, "classes": ["a", "b"]}},
    {"log.csv": "epoch,loss\n0,0.9\n1,0.7\n2,0.7"},
    {"unsorted/new.png": picture("photo")},
]
SEEDS = 60


class Row(NamedTuple):
    name: str
    label: str
    split: str
    group: str


class Spelling(random.Random):
    """A set, and the choices that its writer makes."""

    def __init__(self, seed):
        super().__init__(seed)
        classes = self.sample(self.choice(CLASSES), self.randint(2, 3))
        splits = self.choice([[""], ["train", "val"], ["train", "test"], [*SPLITS]])
        self.words = {"": ""} | {split: self.choice(SPLITS[split]) for split in SPLITS}
        self.is_split = splits != [""]
        kinds = [(c, s) for c in classes for s in splits for _ in range(self.randint(1, 3))]
        self.shuffle(kinds)
        stem, suffix = self.choice(STEMS), self.choice([".png", ".PNG", ".jpg"])
        self.rows = [Row(stem.format(n) + suffix, *it, f"g{n // 3}") for n, it in enumerate(kinds)]
        self.folder = self.choice(["", "images/", "data/", "images/site-{}/", "batch{}/"])

    def path(self, row):
        return self.folder.format(int(row.group[1:]) % 2) + row.name

    def flat(self):
        return {self.path(row): picture("photo") for row in self.rows}

    def by_split(self):
        found = defaultdict(list)
        for row in self.rows:
            found[self.words[row.split]].append(row)
        return found.items()

    def label(self, row):
        return row.label + self.choice(["", ".0"]) * row.label.isdigit()

    def delimited(self, rows):
        dialect = {"delimiter": self.choice(",;\t|"), "lineterminator": self.choice(["\n", "\r\n"])}
        csv.writer(text := io.StringIO(), **dialect, quoting=self.choice([0, 1])).writerows(rows)
        return text.getvalue().encode(self.choice(["utf-8", "utf-8-sig", "utf-16"]))

    def records(self, rows, *, splits):
        path = self.choice(["path", "File Name", "image", "photo"])
        label = self.choice(["label", "Class", "category", "target", "diagnosis"])
        split = self.choice(["split", "Set", "partition", "fold", "purpose"])
        group = self.choice(["group", "patient_id", "Video"])
        records = [
            {path: self.path(it), label: self.label(it), group: it.group, "width": 40}
            | ({split: self.words[it.split]} if splits else {})
            for it in rows
        ]
        keys = self.sample([*records[0]], len(records[0]))
        return [{key: record[key] for key in keys} for record in records]

    def saved(self, stem, records):
        suffix = self.choice(["csv", "tsv", "json", "jsonl", "parquet"])
        lines = [[*records[0]], *(record.values() for record in records)]
        writers = {
            "json": lambda: records,
            "jsonl": lambda: "\n".join(map(json.dumps, records)),
            "parquet": pd.DataFrame(records).to_parquet,
        }
        return {f"{stem}.{suffix}": writers.get(suffix, lambda: self.delimited(lines))()}


def folders(it):
    parts = it.choice(["{split}/{label}/", "{label}/{split}/", "set/{split}/{label}/images/"])
    paths = [
        parts.format(split=it.words[row.split], label=row.label).replace("//", "/").lstrip("/")
        + row.name
        for row in it.rows
    ]
    masks = [it.choice([f"{path}_mask.png", f"masks/{path}"]) for path in paths] * it.randint(0, 1)
    return dict.fromkeys(paths, picture("photo")) | dict.fromkeys(masks, picture("mask")), False


def one_table(it):
    stem = it.choice(["labels", "metadata", "export"])
    return it.flat() | it.saved(stem, it.records(it.rows, splits=it.is_split)), True


def table_for_each_split(it):
    files = it.flat()
    for word, rows in it.by_split():
        files |= it.saved(word or "labels", it.records(rows, splits=False))
    return files, True


def columns_of_marks(it):
    classes, files = sorted({row.label for row in it.rows}), {}
    for word, rows in it.by_split():
        above = f"{word}/" if word else ""
        files |= {above + row.name: picture("photo") for row in rows}
        lines = [[row.name, *(int(row.label == name) for name in classes)] for row in rows]
        files[f"{above}_classes.csv"] = it.delimited([["filename", *classes], *lines])
    return files, False


def lists(it):
    files, sign = it.flat(), it.choice([" ", "  ", "\t", ","])
    for word, rows in it.by_split():
        lines = (f"{it.path(row)}{sign}{it.label(row)}\n" for row in rows)
        files[f"{word or 'labels'}{it.choice(['', '_list'])}.txt"] = "".join(lines)
    return files, False


def folders_with_lists(it):
    files = {f"{row.label}/{row.name}": picture("photo") for row in it.rows}
    for word, rows in it.by_split() if it.is_split else ():
        files[f"{word}.txt"] = "".join(f"{row.label}/{row.name}\n" for row in rows)
    return files, False


def vertex(it):
    uses = {"": "UNASSIGNED", "train": "TRAIN", "val": "VALIDATION", "test": "TEST"}
    rows = [(uses[row.split], f"gs://bucket/x/{it.path(row)}", row.label) for row in it.rows]
    lines = [
        {"imageGcsUri": uri, "classificationAnnotation": {"displayName": label}}
        | {"dataItemResourceLabels": {"aiplatform.googleapis.com/ml_use": use.lower()}}
        for use, uri, label in rows
    ]
    files = [{"all.csv": it.delimited(rows)}, {"all.jsonl": "\n".join(map(json.dumps, lines))}]
    return it.flat() | it.choice(files), False


def coco(it):
    files, classes = it.flat(), sorted({row.label for row in it.rows})
    for word, rows in it.by_split():
        number = it.choice([int, str])
        files[f"{it.choice(['', 'annotations/'])}{word or 'trap'}.json"] = {
            "categories": [{"id": n + 1, "name": name} for n, name in enumerate(classes)],
            "images": [
                {"id": number(n), "file_name": it.path(row), "seq_id": row.group}
                for n, row in enumerate(rows)
            ],
            "annotations": [
                {"image_id": number(n), "category_id": classes.index(row.label) + 1}
                for n, row in reversed([*enumerate(rows)])
            ],
        }
    return files, True


def edge_impulse(it):
    files = [
        {"path": it.path(row), "category": it.words[row.split] or "split"}
        | {"label": {"type": "label", "label": row.label}, "boundingBoxes": []}
        for row in it.rows
    ]
    return it.flat() | {"info.labels": {"version": 1, "files": files}}, False


def fiftyone(it):
    files, classes = {}, sorted({row.label for row in it.rows})
    for word, rows in it.by_split():
        above = f"{word}/" if word else ""
        files |= {f"{above}data/{row.name}": picture("photo") for row in rows}
        labels = {row.name[:-4]: classes.index(row.label) for row in rows}
        files[f"{above}labels.json"] = {"classes": classes, "labels": labels}
    return files, False


def label_studio(it):
    tasks = []
    for row in it.rows:
        name = row.name.replace(" ", "_").replace("(", "").replace(")", "")
        data = {"image": f"/data/upload/1/{it.getrandbits(32):08x}-{name}"}
        result = {"type": "choices", "from_name": "kind", "value": {"choices": [row.label]}}
        data |= {"split": it.words[row.split]} if it.is_split else {}
        tasks.append({"data": data, "annotations": [{"result": [result]}]})
    return it.flat() | {"project-1.json": tasks}, False


def read_back(root):
    parts = SplitReader(root, ReadOptions(warn=lambda _: None))
    parts.first("train")
    # With nothing held out, it makes no difference whether the one part is called train.
    sets = {"": parts.sets["train"]} if [*parts.sets] == ["train"] else parts.sets
    return Counter(
        Row(data.images[row].name, data.classes[target], split, data.group(row))
        for split, data in sets.items()
        for row, target in enumerate(data.targets)
    )


@pytest.mark.parametrize(
    "writer",
    [
        *(folders, one_table, table_for_each_split, columns_of_marks, lists, folders_with_lists),
        *(vertex, coco, edge_impulse, fiftyone, label_studio),
    ],
)
def test_a_set_reads_back_as_itself_or_is_refused(tmp_path, writer):
    refusals = []
    for seed in range(SEEDS):
        spelling = Spelling(seed)
        files, has_groups = writer(spelling)
        for clutter in spelling.sample(CLUTTER, 2):
            files |= clutter
        try:
            found = read_back(write(tmp_path / str(seed), files))
        except DikiError as error:
            refusals.append(str(error))
        else:
            rows = (row if has_groups else row._replace(group="") for row in spelling.rows)
            assert found == Counter(rows), seed
    assert len(refusals) < SEEDS / 2, refusals
