"""`benchmarks/cut.py`, on stand-ins in the layouts of the public datasets."""

import csv
import runpy
import sys
from pathlib import Path

import pytest
from PIL import Image

from diki.bench.datasets.tasks import load_tasks
from diki.bench.protocol import load_protocol

SCRIPT = Path(__file__).parents[2] / "benchmarks/cut.py"


def put(file, shade=0, size=(8, 8)):
    file.parent.mkdir(parents=True, exist_ok=True)
    Image.new("L", size, shade).save(file)


def shades(folder):
    return {Image.open(file).getpixel((0, 0))[0] for file in folder.glob("*/*")}


@pytest.fixture
def sources(tmp_path):
    root = tmp_path / "sources"
    blood, solar = ["image ID,class label"], []
    for n in range(50):
        for kind in ("diatom_chain_tube", "fecal_pellet", "ephyra"):
            put(root / f"plankton/train/{kind}/{n}.jpg")
        for label, kind in enumerate(("Maize", "Fat Hen")):
            put(root / f"seedlings/{kind}/{n}.png", size=(300, 450))
            put(root / f"wbc/Dataset {label + 1}/{n:03}.bmp")
            put(root / f"elpv/data/images/{kind[0]}{n}.png")
            solar.append(f"images/{kind[0]}{n}.png  {label / 3}  mono")
        blood.append(f"{n},{(1, 4, 5)[n % 3]}")
        for kind in ("crazing", "rolled-in_scale"):
            put(root / f"neu-det/IMAGES/{kind}_{n}.jpg")
        put(root / f"deeppcb/PCBData/group1/1/{n}_test.jpg", 5 * n, (640, 640))
        (root / "deeppcb/PCBData/group1/1_not").mkdir(exist_ok=True)
        (root / f"deeppcb/PCBData/group1/1_not/{n}.txt").write_text(
            "0 0 20 20 1\n99 99 130 130 6\n"
        )
        for offset, (number, kind) in enumerate(((19, "Crack"), (35, "Free"))):
            group, shot = divmod(n, 5)
            shade = 20 * group + 10 * offset
            put(root / f"gtsrb/Images/{number:05}/{group:05}_{shot:05}.ppm", shade)
            name = f"exp{shot + 1}_num_{170 * group + 23 * shot}.jpg"
            put(root / f"magnetic-tiles/MT_{kind}/Imgs/{name}", shade)
        for kind in ("Forest", "SeaLake"):
            put(root / f"eurosat/2750/{kind}/{n}.jpg")
    (root / "elpv/data/labels.csv").write_text("\n".join(solar))
    for name in ("Dataset 1", "Dataset 2"):
        (root / f"wbc/Class Labels of {name}.csv").write_text("\n".join(blood))
    return root


@pytest.mark.slow
def test_it_cuts_what_is_on_disk_and_names_the_rest(sources, tmp_path, monkeypatch, capsys):
    data = tmp_path / "data"
    monkeypatch.setattr(sys, "argv", ["cut.py", str(sources), str(data)])
    with pytest.raises(SystemExit, match="9 tasks were not cut"):
        runpy.run_path(str(SCRIPT), run_name="__main__")
    assert f"dtd was not cut: {sources / 'dtd'}" in capsys.readouterr().err

    tasks = {task.name: task for task in load_tasks(load_protocol("hard"), data)}
    assert {name: task.train.classes for name, task in tasks.items()} == {
        "blood": ("eosinophil", "neutrophil"),
        "pcb": ("open circuit", "pin hole"),
        "plankton": ("diatom chain tube", "fecal pellet"),
        "seedlings": ("fat hen", "maize"),
        "solar": ("functional", "probably functional"),
        "tiles": ("crack", "no defect"),
    }
    assert {len(task.train) for task in tasks.values()} == {2 * 16}
    assert len(tasks["plankton"].test) == 2 * 30
    assert Image.open(tasks["pcb"].train.images[0]).size == (96, 96)
    assert Image.open(tasks["seedlings"].train.images[0]).size == (224, 336)
    assert (data / "mini/eurosat/test/Sea or Lake").is_dir()
    assert (data / "mini/steel/train/rolled-in scale").is_dir()

    for task in ("mini/signs", "hard/pcb", "hard/tiles"):  # a sign, board or tile has one shade
        assert not shades(data / task / "train") & shades(data / task / "test")
    with (data / "hard/tiles/train-groups.csv").open() as file:
        groups = {row["group"] for row in csv.DictReader(file)}
    assert (
        len(groups) == len(shades(data / "hard/tiles/train")) == len({*tasks["tiles"].train.groups})
    )
