"""Time and peak memory at ten times the size, on a tiny backbone.

    python benchmarks/scale.py WORK [CHECK...]

The images are 64 pixels a side, so 100,000 of them overflow the cache of decoded images onto the
disk. Figures go to results/scale.json.
"""

import argparse
import shutil
import subprocess
import sys
import time
import timeit
from itertools import pairwise
from pathlib import Path
from statistics import median

import numpy as np
import psutil
from PIL import Image
from recording import DIKI, alone, record, run_measured

from diki import Bank
from diki.backbone.hardware import Hardware
from diki.bench.machine import peak_memory_mb
from diki.model.examples import MAX_EXAMPLES

CHECKS = ["diki-plus", "diki", "update", "audit", "limit", "suggest", "predict", "out", "large"]
CLASSES = 1000
SIDE = 64
LARGE = [("RGB", 17_000), ("I;16", 17_000), ("RGBA", 7100)]
HARDWARE = {"device": "cpu", "precision": "fp32", "batch_size": 256}


class Mosaics:
    """Labelled pairs that are drawn when asked for: a class's own tiles, under noise."""

    def __init__(self, count, classes=CLASSES):
        self.count, self.classes = count, classes
        self.tiles = np.random.default_rng(0).integers(128, size=(CLASSES, 8, 8, 3), dtype=np.uint8)
        self.noise = np.random.default_rng(1).integers(128, size=(count, 8, 8, 3), dtype=np.uint8)

    def __len__(self):
        return self.count

    def __getitem__(self, row):
        return self.tiles[row % self.classes] + self.noise[row], f"class {row % self.classes}"


def learn(work, method, images):
    bank = Bank.open(work / "bank", **HARDWARE)
    options = {"method": method, "epochs": 1, "images_per_step": 4096, "replace": True}
    report = bank.learn(Mosaics(images), task="mosaics", **options)
    return {
        "seconds": report.seconds,
        "peak_memory_mb": peak_memory_mb(Hardware.choose(**HARDWARE)),
        "task_mb": (bank.path / "tasks/mosaics.safetensors").stat().st_size / 2**20,
    }


def update(work, examples):
    """Seconds to add 20 images to a task of 10 classes, on features as wide as the real ones."""
    bank = Bank.open(work / "wide", **HARDWARE)
    mosaics = Mosaics(examples + 100, classes=10)
    pairs = [mosaics[row] for row in range(len(mosaics))]
    bank.learn(pairs[:examples], task="mosaics", method="ridge", replace=True)
    seconds = []
    for first in range(examples, len(pairs), 20):
        started = time.perf_counter()
        bank.embed([image for image, _ in pairs[first : first + 20]])
        encoding = time.perf_counter() - started
        seconds.append(bank.update("mosaics", pairs[first : first + 20]).seconds - encoding)
    started = time.perf_counter()
    bank.predict(pairs[0][0])
    return {
        "seconds": median(seconds),
        "first_prediction_seconds": time.perf_counter() - started,
        "task_mb": (bank.path / "tasks/mosaics.safetensors").stat().st_size / 2**20,
    }


def audit(work, examples):
    """Seconds to audit a task of 10 classes, on features as wide as the real ones."""
    bank, mosaics = Bank.open(work / "wide", **HARDWARE), Mosaics(examples, classes=10)
    bank.learn(mosaics, task="mosaics", method="ridge", replace=True)
    return {"seconds": median(timeit.repeat(lambda: bank.audit("mosaics"), number=1, repeat=5))}


def limit(work, action):
    """A task of nearly the most examples that one may have, and an update that fills it."""
    bank, mosaics = Bank.open(work / "wide", **HARDWARE), Mosaics(MAX_EXAMPLES, classes=10)
    if action == "learn":
        pairs = [mosaics[row] for row in range(MAX_EXAMPLES - 20)]
        report = bank.learn(pairs, task="full", method="ridge", replace=True)
    else:
        report = bank.update("full", [mosaics[row] for row in range(MAX_EXAMPLES)[-20:]])
    return {
        "examples": report.images,
        "seconds": report.seconds,
        "peak_memory_mb": peak_memory_mb(Hardware.choose(**HARDWARE)),
        "task_mb": (bank.path / "tasks/full.safetensors").stat().st_size / 2**20,
    }


def suggest(work, images):
    """Twenty picks from a pile that is drawn as it is read, on features of the real width."""
    bank, mosaics = Bank.open(work / "wide", **HARDWARE), Mosaics(images + 200, classes=10)
    bank.learn([mosaics[row] for row in range(200)], task="few", method="ridge", replace=True)
    started = time.perf_counter()
    bank.suggest("few", (mosaics[row][0] for row in range(200, len(mosaics))))
    seconds = time.perf_counter() - started
    return {"seconds": seconds, "peak_memory_mb": peak_memory_mb(Hardware.choose(**HARDWARE))}


def predict(work, paths):
    """The command's time and memory as it passes a tenth of the paths, and all of them."""
    mosaics = Mosaics(2 * CLASSES)
    pairs = [mosaics[row] for row in (0, 1, CLASSES, CLASSES + 1)]
    Bank.open(work / "bank").learn(pairs, task="two", method="ridge", replace=True)
    Image.fromarray(pairs[0][0]).save(work / "image.png")
    (work / "paths.txt").write_text(f"{work / 'image.png'}\n" * (paths + 10_000))
    command = [*DIKI, "predict", work / "bank", "-", "--task", "two"]
    command += ["--format", "csv", "--batch-size", "256"]
    figures, started = {}, time.perf_counter()
    with (work / "paths.txt").open() as listed:
        process = psutil.Popen(command, stdin=listed, stdout=subprocess.PIPE)
    for done, _ in enumerate(process.stdout):
        if done in (paths // 10, paths):
            memory = process.memory_info().rss // 2**20
            figures[done] = {"seconds": time.perf_counter() - started, "memory_mb": memory}
    return figures


def out(work, sizes):
    """The command's peak memory for a folder of distinct files, and again once all are done."""
    mosaics, figures = Mosaics(max(sizes), classes=10), {}
    pairs = [mosaics[row] for row in range(200)]
    Bank.open(work / "bank").learn(pairs, task="ten", method="ridge", replace=True)
    shutil.rmtree(archive := work / "archive", ignore_errors=True)
    for start, size in pairwise((0, *sizes)):
        for row in range(start, size):
            (folder := archive / f"{row // 1000:03}").mkdir(parents=True, exist_ok=True)
            Image.fromarray(mosaics[row][0]).save(folder / f"{row}.png")
        for suffix in ("csv", "parquet"):
            (file := work / f"scores.{suffix}").unlink(missing_ok=True)
            command = [*DIKI, "predict", work / "bank", archive, "--task", "ten", "--out", file]
            for run in ("first", "again"):
                seconds, peak = run_measured([*command, "--batch-size", "256"])
                figures[f"{size} {suffix} {run}"] = {"seconds": seconds, "peak_memory_mb": peak}
    return figures


def large(work):
    """Peak memory in MB, for one flat PNG of each kind and for four."""
    figures = {}
    for mode, side in LARGE:
        alone(_draw_flat, file := work / "large.png", mode, side)
        figures[f"{mode} {side}"] = {n: alone(_peak_memory, work, [file] * n) for n in (1, 4)}
    return figures


def _draw_flat(file, mode, side):
    Image.new(mode, (side, side), 100).save(file)


def _peak_memory(work, files):
    Bank.open(work / "bank", **HARDWARE).embed(files)
    return peak_memory_mb(Hardware.choose(**HARDWARE))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("work", type=Path)
    parser.add_argument("checks", nargs="*", default=CHECKS)
    parser.add_argument("--images", type=int, default=100_000)
    parser.add_argument("--paths", type=int, default=1_000_000)
    given = parser.parse_args()
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    import tiny

    for bank, shape in (("bank", {"size": SIDE}), ("wide", {"width": 768})):
        shutil.rmtree(given.work / bank, ignore_errors=True)
        model = tiny.save_siglip(given.work / f"{bank}-model", **shape)
        Bank.create(given.work / bank, backbone=model)
    sizes = (given.images // 10, given.images)
    for name in given.checks:
        if name == "predict":
            figures = predict(given.work, given.paths)
        elif name == "out":
            figures = out(given.work, sizes)
        elif name == "large":
            figures = large(given.work)
        elif name == "update":
            figures = {size: alone(update, given.work, size) for size in (1000, 10_000, 19_900)}
        elif name == "audit":
            figures = {size: alone(audit, given.work, size) for size in (2000, 20_000, 40_000)}
        elif name == "limit":
            figures = {action: alone(limit, given.work, action) for action in ("learn", "update")}
        elif name == "suggest":
            figures = {images: alone(suggest, given.work, images) for images in sizes}
        else:
            figures = {images: alone(learn, given.work, name, images) for images in sizes}
        record("scale", name, figures, Hardware.choose(**HARDWARE))


if __name__ == "__main__":
    main()
