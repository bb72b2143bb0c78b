"""What speed and a small size cost in accuracy: int8, exports and other backbones.

These are checks of speed.py. WORK keeps the features, so that a stopped run goes on where it was.
"""

import shutil
from statistics import mean

import numpy as np
from trust import HARD, MINI_6

from diki import Bank

SETS = {"hard": [f"hard/{task}" for task in HARD], "mini-6": [f"mini/{task}" for task in MINI_6]}
SMALL = "facebook/dinov2-small"
BACKBONES = [SMALL, "google/siglip2-base-patch16-224", "google/vit-base-patch16-224"]


def int8(data, work, backbone):
    """`ridge`, learned in one precision and asked in the same or the other."""
    precisions, found = ("fp32", "int8"), {}
    for name, tasks in SETS.items():
        figures = found[name] = {}
        for learned in precisions:
            path = taught(data, work, backbone, tasks, learned).path
            for asked in precisions:
                bank = Bank.open(path, precision=asked, cache=work / "features")
                figures[f"{learned}, asked in {asked}"] = accuracies(data, bank, tasks)["mean"]
        tests = [data / task / "test" for task in tasks]
        exact, quick = (
            Bank.open(path, precision=each, cache=work / "features").embed(tests)
            for each in precisions
        )
        gaps = 100 * (1 - (exact * quick).sum(1, dtype=np.float64))
        figures["cosine in percent"] = {"mean": 100 - gaps.mean(), "least": 100 - gaps.max()}
    return found


def by_backbone(data, work, backbone):
    found = {}
    for name, tasks in SETS.items():
        found[name] = accuracies(data, taught(data, work, backbone, tasks, "fp32"), tasks)
    return found


def exports(data, work, backbone):
    """The tasks of `hard` as one of 43 classes, and `blood` with a branch. The bank is in fp32."""
    train, test = (
        [(x, "/".join(x.parts[-4::2])) for x in sorted(data.glob(f"hard/*/{split}/*/*"))]
        for split in ("train", "test")
    )
    blood = data / "hard/blood"
    cases = {
        "ridge": (backbone, "ridge", train, test[::2]),
        "diki-plus": (backbone, "diki-plus", blood / "train", blood / "test"),
        "dinov2-small": (SMALL, "ridge", train, test[::2]),
    }
    found = {}
    for name, (model, method, learned, checked) in cases.items():
        bank = new_bank(work, model, "fp32")
        bank.learn(learned, task="task", method=method)
        for precision in ("int8", "fp32"):
            file = work / f"{name}-{precision}.onnx"
            report = bank.export("task", file, int8=precision == "int8", check=checked)
            shares = ("agreement", "accuracy", "bank_accuracy")
            figures = {key: 100 * getattr(report, key) for key in shares}
            found[file.stem] = figures | {"images": report.images, "mb": report.size / 1e6}
            print(file.stem, found[file.stem], flush=True)
    return found


def taught(data, work, backbone, tasks, precision):
    bank = new_bank(work, backbone, precision)
    for task in tasks:
        bank.learn(data / task / "train", method="ridge")
    return bank


def accuracies(data, bank, tasks):
    found = {}
    for task in tasks:
        folder = data / task
        found[folder.name] = 100 * bank.evaluate(folder / "test", task=folder.name).accuracy
    return {"mean": mean(found.values())} | found


def new_bank(work, backbone, precision):
    path = work / "banks" / f"{backbone.replace('/', '-')}-{precision}"
    shutil.rmtree(path, ignore_errors=True)
    return Bank.create(path, backbone=backbone, precision=precision, cache=work / "features")
