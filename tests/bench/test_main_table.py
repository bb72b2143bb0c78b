"""The paper's main table from end to end, on stand-ins for the 11 datasets in their layouts."""

import json
import pickle
import struct

import numpy as np
import pytest
import tiny

from diki.bench.datasets.catalogue import CATALOGUE

COUNTS = {"train": 5, "val": 1, "test": 2}
CLASSES = {"red": (200, 30, 30), "blue": (30, 30, 200)}
SHORT = """
[settings]
diki = { epochs = 1 }
prompts = { epochs = 1 }
finetuning = { iterations = 0, images_per_step = 4, warm_up = 1 }
lwf-vr = { sentences = 4 }
zscl = { average_every = 1 }
"""


def pictures(folder):
    """Write each part's pictures, and return its rows as a split file has them."""
    folder.mkdir(parents=True)
    parts = {part: [] for part in COUNTS}
    for number, (part, rows) in enumerate(parts.items()):
        for label, (name, colour) in enumerate(CLASSES.items()):
            for seed in range(10 * number, 10 * number + COUNTS[part]):
                tiny.picture(colour, seed).save(folder / f"{name}{seed}.jpg")
                rows.append([f"{name}{seed}.jpg", label, name])
    return parts


@pytest.fixture
def root(tmp_path):
    root, draw = tmp_path / "datasets", np.random.default_rng(0)
    for dataset in (each for each in CATALOGUE.values() if each.split_file):
        parts = pictures(root / dataset.folder / dataset.images)
        (root / dataset.folder / dataset.split_file).write_text(json.dumps(parts))
    for part, rows in pictures(root / "fgvc_aircraft/images").items():
        lines = [f"{file.removesuffix('.jpg')} {name}\n" for file, _, name in rows]
        (root / f"fgvc_aircraft/images_variant_{part}.txt").write_text("".join(lines))
    (root / "fgvc_aircraft/variants.txt").write_text("\n".join(CLASSES))
    for name in ("cifar100", "mnist", "conceptual_captions"):
        (root / name).mkdir()
    (root / "cifar100/meta").write_bytes(pickle.dumps({"fine_label_names": list(CLASSES)}))
    for name, count in (("train", 10), ("test", 4)):
        planes = draw.integers(256, size=(count, 3072), dtype=np.uint8)
        content = {"data": planes, "fine_labels": [0, 1] * (count // 2)}
        (root / "cifar100" / name).write_bytes(pickle.dumps(content))
    for name, count in (("train", 50), ("t10k", 10)):
        images = struct.pack(">4I", 2051, count, 28, 28) + draw.bytes(count * 784)
        (root / f"mnist/{name}-images-idx3-ubyte").write_bytes(images)
        labels = struct.pack(">2I", 2049, count) + bytes(n % 10 for n in range(count))
        (root / f"mnist/{name}-labels-idx1-ubyte").write_bytes(labels)
    pictures(root / "imagenet/images/train/n01440764")
    captions = "a red thing\thttp://example.org/1\na blue thing\thttp://example.org/2\n"
    (root / "conceptual_captions/Validation_GCC-1.1.0-Validation.tsv").write_text(captions)
    return root


@pytest.fixture
def main(cli, root, clip, tmp_path):
    (tmp_path / "short.toml").write_text(f'extends = "mtil-2"\n{SHORT}')
    options = ("--protocol", tmp_path / "short.toml", "--backbone", clip)
    return lambda: cli("bench", "study", "main", "--data", root, "--out", tmp_path, *options)


@pytest.mark.slow
def test_one_command_prints_every_method_beside_its_published_figures(main, cli, tmp_path):
    run = main()
    assert run.code == 0, run.err
    rows = {line.split("  ")[0]: line for line in run.out.splitlines()}
    assert "64.4 / 74.5 / 85.5" in rows["DIKI"] and "64.2 / 74.5 / 83.4" in rows["ZSCL"]
    assert "torchvision's splits" in rows["ZSCL"] and "/" not in rows["L2P"]
    assert "differs from the published ones in its backbone, splits, settings." in run.out
    runs = json.loads((tmp_path / "studies/main.json").read_text())["runs"]
    assert np.shape([each["matrix"] for each in runs]) == (13, 11, 11)
    assert runs[-1]["settings"]["options"]["vote"]
    assert cli("bench", "report", tmp_path).code == 0
    assert "Study main, on short. This run differs" in (tmp_path / "report.md").read_text()


def test_missing_captions_are_named_before_any_method_runs(main, root, tmp_path):
    (captions,) = (root / "conceptual_captions").iterdir()
    captions.unlink()
    run = main()
    assert run.code == 2 and f"{captions} has none" in run.err
    assert not list(tmp_path.rglob("seed-0.json"))
