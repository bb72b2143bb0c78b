"""What training gains and costs: `diki-plus` against the frozen head and a tuned ResNet-18.

    python benchmarks/training.py DATA WORK [CHECK...] [--seeds N]

Runs take a core each. WORK keeps every finished run, so a stopped check goes on where it was; empty
it after a change to diki. Run nothing beside `cost` and `correction`. Figures go to
results/training.json.
"""

import argparse
import json
import logging
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean, median

import peers
import resnet
import torch
from accuracy import TEMPLATES
from recording import percent, record, with_mean

from diki import Bank
from diki.backbone.encoder import frozen_pass
from diki.backbone.hardware import Hardware
from diki.backbone.model import Backbone
from diki.data.labels import DEFAULT_TEMPLATE
from diki.defaults import BACKBONE
from diki.store.atomic import write_whole

CHECKS = ["hard", "mini", "more", "peer_rate", "peer", "new_classes", "tags"]
CHECKS += ["cost", "correction", "chart"]
HARD = ["plankton", "seedlings", "pcb", "tiles", "solar", "blood"]  # the slowest first
MORE = ["pcb", "plankton", "seedlings", "solar"]
SHOTS = [16, 64, 200]
RATES = [3e-4, 1e-3, 3e-3, 6e-3, 1e-2]
PEER_SAMPLES = 2400
RESULTS = Path(__file__).parent / "results/training.json"


def labelled(folder, shots=None):
    """The first so many images of a class, by name, are a random sample."""
    classes = sorted(folder.iterdir())
    return [(file, it.name) for it in classes for file in sorted(it.iterdir())[:shots]]


class Runs:
    """Each method is one run, which gives what JSON can hold."""

    def __init__(self, data, work):
        self.data, self.work = data, work

    def learned(self, task, shots=None, seed=0):
        """Its seconds are those of `learn` on a warm cache, and of one pass over the images."""
        folder = self.data / task
        train = folder if folder.is_file() else labelled(folder / "train", shots)
        test = (folder.parent if folder.is_file() else folder) / "test"
        template = TEMPLATES[folder.name] if task.startswith("mini") else DEFAULT_TEMPLATE
        with tempfile.TemporaryDirectory() as path:
            bank = Bank.create(path, cache=self.work / "features")
            bank.learn(train, task="frozen", method="ridge", template=template, seed=seed)
            report = bank.learn(train, task="whole", template=template, seed=seed)
            frozen, whole = (bank.evaluate(test, task=name) for name in ("frozen", "whole"))
        low, high = report.accuracy_interval
        return {
            "ridge": 100 * frozen.accuracy,
            "diki-plus": 100 * whole.accuracy,
            "reported": 100 * report.accuracy,
            "reported_frozen": 100 * report.frozen_accuracy,
            "interval": [100 * low, 100 * high],
            "interval_holds": low <= whole.accuracy <= high + 1e-9,
            "outcome": report.training.outcome,
            "augmentations": report.training.augmentations,
            "seconds": report.seconds + report.images * pass_seconds(),
        }

    def in_steps(self, task):
        """Every other class is learned, an update adds the rest, and only those are scored."""
        train, test = (labelled(self.data / task / split) for split in ("train", "test"))
        added, found = sorted({label for _, label in train})[1::2], {}
        with tempfile.TemporaryDirectory() as path:
            bank = Bank.create(path, cache=self.work / "features")
            for method in ("ridge", "diki-plus"):
                bank.learn([it for it in train if it[1] not in added], task=method, method=method)
                bank.update(method, [it for it in train if it[1] in added])
                recall = bank.evaluate(test, task=method).recall
                found[method] = 100 * fmean(recall[name] for name in added)
        return found

    def resnet(self, task, shots, split, rate, seconds=None):
        effort = {"seconds": seconds} if seconds else {"samples": PEER_SAMPLES}
        label = resnet.tune(labelled(self.data / task / "train", shots), rate, **effort)
        files, truths = zip(*labelled(self.data / task / split), strict=True)
        return percent(map(str.__eq__, label(files), truths))

    def remembered(self, name, *arguments):
        file = self.work / "runs" / "-".join(map(str, [name, *arguments])).replace("/", "-")
        if not file.exists():
            logging.getLogger("diki").setLevel(logging.ERROR)
            write_whole(file, json.dumps(getattr(self, name)(*arguments)).encode())
        return json.loads(file.read_bytes())


def pass_seconds():
    backbone = Backbone.load(BACKBONE)
    job = partial(frozen_pass, backbone.inference, peers.random_pixels(backbone))
    return peers.median_seconds({"pass": job}, 1)["pass"] / backbone.hardware.batch_size


class Checks:
    def __init__(self, data, work, seeds, pool):
        self.data, self.work, self.seeds, self.pool = data, work, range(seeds), pool

    def run(self, name, cases):
        """Map each key of `cases` to the result of a run with those arguments."""
        runs = Runs(self.data, self.work)
        begun = {key: self.pool.submit(runs.remembered, name, *its) for key, its in cases.items()}
        return {key: each.result() for key, each in begun.items()}

    def hard(self):
        cases = {(task, seed): (f"hard/{task}", None, seed) for seed in self.seeds for task in HARD}
        grouped = {"tiles": ("hard/tiles/train-groups.csv", None, 0)}
        runs = self.run("learned", cases | grouped)
        by_task = {task: [runs[task, seed] for seed in self.seeds] for task in sorted(HARD)}
        return summary(by_task) | {"tiles_with_groups": runs["tiles"]}

    def mini(self):
        runs = self.run("learned", {task: (f"mini/{task}", None, 0) for task in TEMPLATES})
        return summary({task: [run] for task, run in runs.items()})

    def more(self):
        runs = self.run("learned", {(t, n): (f"more/{t}", n, 0) for n in SHOTS for t in MORE})
        return {n: summary({task: [runs[task, n]] for task in MORE}) for n in SHOTS}

    def peer_rate(self):
        """The ResNet's rate is chosen on `val`, from 64 images a class."""
        cases = {(t, rate): (f"more/{t}", 64, "val", rate) for rate in RATES for t in MORE}
        runs = self.run("resnet", cases)
        return {rate: with_mean({task: runs[task, rate] for task in MORE}) for rate in RATES}

    def peer(self):
        """On each task, the ResNet trains for as long as `learn` took."""
        rates = self.peer_rate()
        rate = max(rates, key=lambda each: rates[each]["mean"])
        sets = {"hard": [(f"hard/{task}", None) for task in HARD]}
        sets |= {shots: [(f"more/{task}", shots) for task in MORE] for shots in SHOTS}
        ours = self.run("learned", {case: (*case, 0) for its in sets.values() for case in its})
        cases = {case: (*case, "test", rate, round(run["seconds"])) for case, run in ours.items()}
        runs = self.run("resnet", cases)
        return {"rate": rate} | {
            name: with_mean({Path(case[0]).name: runs[case] for case in its})
            for name, its in sets.items()
        }

    def new_classes(self):
        runs = self.run("in_steps", {task: (f"hard/{task}",) for task in HARD})
        methods = ("ridge", "diki-plus")
        return {it: with_mean({task: run[it] for task, run in runs.items()}) for it in methods}

    def tags(self):
        folder, found = self.data / "aerial-tags", {}
        with tempfile.TemporaryDirectory() as path:
            bank = Bank.create(path, cache=self.work / "features")
            for method in ("ridge", "diki-plus"):
                bank.learn(folder / "train.csv", task=method, method=method, multi_label=True)
                result = bank.evaluate(folder / "test.csv", task=method)
                found[method] = {
                    "mean_average_precision": 100 * result.tags.mean_average_precision,
                    "zero_shot": 100 * result.tags.zero_shot_mean_average_precision,
                    "micro_f1": 100 * result.tags.micro_f1,
                    "every_tag_right": 100 * result.accuracy,
                }
        return found

    def cost(self):
        """On all cores. `learn` is the whole command, in a new process."""
        seconds = {}
        with tempfile.TemporaryDirectory() as path:
            for task in ("hard/pcb", "mini/steel"):
                started = time.perf_counter()
                command = [sys.executable, "-m", "diki", "learn", path, self.data / task / "train"]
                subprocess.run(command, check=True, capture_output=True)
                seconds[Path(task).name] = time.perf_counter() - started
            train, started = labelled(self.data / "hard/pcb/train"), time.perf_counter()
            resnet.tune(train, RATES[1], samples=PEER_SAMPLES)
            seconds["resnet"] = time.perf_counter() - started

            bank, files = Bank.open(path), [file for file, _ in train]
            jobs = {task: partial(bank.predict, files, task=task) for task in ("pcb", "steel")}
            taken = peers.median_seconds(jobs | {"pass": partial(bank.embed, files)}, 5)
        one_pass = taken["pass"] / len(files)
        return {
            "seconds": seconds,
            "pcb_over_resnet": seconds["pcb"] / seconds["resnet"],
            "steel_passes": seconds["steel"]
            / one_pass
            / len(labelled(self.data / "mini/steel/train")),
            "answer_passes": {task: taken[task] / taken["pass"] for task in jobs},
        }

    def correction(self):
        """One label is changed in a task of about 1,000 examples that has a branch."""
        train = labelled(self.data / "more/pcb/train", 167)
        with tempfile.TemporaryDirectory() as path:
            bank = Bank.create(path, cache=self.work / "features")
            report = bank.learn(train, task="pcb", epochs=2)
            updates = [bank.update("pcb", [(file, train[-1][1])]) for file, _ in train[:5]]
        return {
            "examples": report.images,
            "outcome": report.training.outcome,
            "seconds": median(it.seconds for it in updates),
        }

    def chart(self):
        """Draw the README's picture, from the figures of `more` and `peer`."""
        from matplotlib.figure import Figure

        saved = json.loads(RESULTS.read_text())
        more = [saved["more"][str(shots)] for shots in SHOTS]
        lines = {
            "diki": ([it["diki-plus"]["mean"] for it in more], "#1f5fbf"),
            "ResNet-18, tuned as long": ([saved["peer"][str(n)]["mean"] for n in SHOTS], "#c4620a"),
            "The frozen model with a ridge": ([it["ridge"]["mean"] for it in more], "#707070"),
        }
        figure = Figure((6.4, 3.6), layout="constrained")
        axes = figure.subplots()
        for name, (accuracies, colour) in lines.items():
            axes.plot(SHOTS, accuracies, "o-", color=colour, label=name)
        axes.set(xscale="log", xlabel="Labelled images a class", ylabel="Test accuracy (%)")
        axes.set_xticks(SHOTS, map(str, SHOTS))
        axes.set_title("Circuit boards, plankton, seedlings and solar cells", loc="left")
        axes.minorticks_off()
        axes.locator_params("y", steps=[5, 10])
        axes.grid(axis="y", alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False, loc="lower right")
        figure.savefig(Path(__file__).parents[1] / "docs/accuracy.png", dpi=130)


def summary(by_task):
    """`by_task` has each task's runs, one a seed."""
    means = {
        method: with_mean({t: fmean(run[method] for run in runs) for t, runs in by_task.items()})
        for method in ("ridge", "diki-plus")
    }
    return means | {"runs": by_task}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("checks", nargs="*", help=f"any of: {', '.join(CHECKS)}")
    parser.add_argument("--seeds", type=int, default=3, help="for hard")
    given = parser.parse_args()
    workers = min(os.cpu_count(), 8)
    with ProcessPoolExecutor(workers, get_context("spawn"), torch.set_num_threads, (1,)) as pool:
        checks = Checks(given.data.resolve(), given.work, given.seeds, pool)
        for name in given.checks or CHECKS:
            if figures := getattr(checks, name)():
                record("training", name, figures, Hardware.choose())


if __name__ == "__main__":
    main()
