"""How well defects are found from a few good frames, beside Anomalib's PatchCore.

    python benchmarks/inspection.py DATA WORK [CHECK...]

DATA holds the folders that benchmarks/README.md describes. For the check `patchcore`, ANOMALIB
names the Python of an environment with `pip install anomalib==2.9.0`. Figures go to
results/inspection.json.
"""

import os
import random
import time
from pathlib import Path
from statistics import fmean, median
from subprocess import PIPE, Popen

import numpy as np
from PIL import Image
from recording import percent, run_checks, with_mean
from sklearn.metrics import roc_auc_score

from diki import Bank

TASKS = ["screw", "bottle", "tire", "spindle"]
FIGURES = ["auroc", "false_alarms", "caught"]
CHECKS = "good_only with_defects untaught_kind more_good many_good miss_rate patchcore".split()  # noqa: SIM905


class Checks:
    def __init__(self, data, bank):
        self.data, self.bank = data / "frames", bank

    def good_only(self):
        return by_figure({task: self.learn(task) and self.measured(task) for task in TASKS})

    def with_defects(self):
        """`named` is the share of the flagged defects whose label is their kind."""
        found = {}
        for task in TASKS:
            self.learn(task, self.files(task, "bad"))
            files = self.defective(task)
            pairs = zip(self.predict(files), files, strict=True)
            named = [it.label == file.parent.name for it, file in pairs if it.label != "good"]
            found[task] = self.measured(task) | {"named": percent(named)}
        return by_figure(found)

    def untaught_kind(self):
        """The share caught of each kind in turn, when all the others were taught."""

        def caught(task, kind):
            self.learn(task, [it for it in self.files(task, "bad") if it.parent.name != kind])
            return 100 * self.bank.evaluate(self.data / task / "test", task="task").caught[kind]

        kinds = {task: {it.parent.name for it in self.defective(task)} for task in TASKS}
        return with_mean(
            {t: fmean(caught(t, kind) for kind in its) for t, its in kinds.items() if len(its) > 1}
        )

    def more_good(self):
        """Three draws from the good frames of training and test. The rest give the false alarms."""

        def drawn(task, count, seed):
            files = self.files(task, "train") + self.files(task, "test/good", "*")
            random.Random(seed).shuffle(files)
            return self.flagged(files[:count], files[count:], self.defective(task))

        return {
            count: by_figure(
                {t: means([drawn(t, count, seed) for seed in range(3)]) for t in TASKS}
            )
            for count in (8, 16, 24, 36)
        }

    def many_good(self):
        """Solar cells of `more`, which has more good ones than a task keeps the patches of."""

        def first(count, cell):
            good, test, defective = (
                sorted(self.data.parent.glob(f"more/solar/{split}/{grade} {cell}*/*"))
                for split, grade in (("train", "f*"), ("test", "f*"), ("test", "defective"))
            )
            return self.flagged(good[:count], test, defective)

        return {n: means([first(n, "mono"), first(n, "poly")]) for n in (16, 32, 64, 128)}

    def flagged(self, taught, good, defective):
        self.bank.learn([(file, "good") for file in taught], task="task", replace=True)
        test = [(file, "good") for file in good] + [(file, "defect") for file in defective]
        result = self.bank.evaluate(test, task="task")
        shares = result.auroc, result.false_alarms, result.caught["defect"]
        return {name: 100 * it for name, it in zip(FIGURES, shares, strict=True)}

    def miss_rate(self):
        """At --max-miss 0.3, which the eight defects of `spindle` can just support, and at 0.15.

        The figures are the shares accepted as good, also under --min-accuracy 0.9.
        """
        found = {}
        for task in TASKS:
            self.learn(task, self.files(task, "bad"))
            parts = {"defective": self.defective(task), "good": self.files(task, "test/good", "*")}
            for option, level in (("max_miss", 0.3), ("max_miss", 0.15), ("min_accuracy", 0.9)):
                found.setdefault(f"{option} {level}", {})[task] = {
                    name: percent(
                        each.accepted and each.label == "good"
                        for each in self.predict(files, **{option: level})
                    )
                    for name, files in parts.items()
                }
        return found

    def patchcore(self):
        return by_figure({task: self.beside_patchcore(task) for task in TASKS})

    def beside_patchcore(self, task):
        """The two take turns on each frame, from its file to its score, and diki has no cache."""
        self.learn(task)
        bank, files, found = Bank.open(self.bank.path), self.files(task, "test"), []
        script = Path(__file__).with_name("patchcore.py")
        command = [os.environ["ANOMALIB"], script, *self.files(task, "train")]
        with Popen(command, stdin=PIPE, stdout=PIPE, text=True) as peer:
            for file in files:
                print(file, file=peer.stdin, flush=True)
                score, seconds = map(float, peer.stdout.readline().split())
                time.sleep(0.05)  # until its threads have stopped spinning
                started = time.perf_counter()
                bank.predict(file, task="task")
                found.append((score, seconds, time.perf_counter() - started))
                time.sleep(0.05)
        scores, theirs, ours = zip(*found, strict=True)
        return {
            "auroc": 100 * roc_auc_score([file.parent.name != "good" for file in files], scores),
            "milliseconds": 1000 * median(theirs),
            "diki_milliseconds": 1000 * median(ours),
        }

    def measured(self, task):
        """A region counts if it touches the mask, and covers at most a quarter of the frame."""
        result = self.bank.evaluate(self.data / task / "test", task="task")
        files = self.defective(task)
        found = {
            "auroc": 100 * result.auroc,
            "false_alarms": 100 * result.false_alarms,
            "caught": 100 * fmean(result.caught[file.parent.name] for file in files),
        }
        if (masks := self.data / task / "masks/test").is_dir():
            hits = []
            for file, each in zip(files, self.predict(files), strict=True):
                mask = np.array(Image.open(masks / file.parent.name / f"{file.stem}.png")) > 0
                left, top, right, bottom = each.region
                inside = mask[top:bottom, left:right]
                hits.append(inside.any() and inside.size <= mask.size / 4)
            found["located"] = percent(hits)
        return found

    def learn(self, task, defective=()):
        report = self.bank.learn(self.data / task / "train", task="task", replace=True)
        pairs = [(file, file.parent.name) for file in defective]
        return self.bank.update("task", pairs) if pairs else report

    def predict(self, files, **options):
        return self.bank.predict(files, task="task", **options)

    def defective(self, task):
        return [file for file in self.files(task, "test") if file.parent.name != "good"]

    def files(self, task, split, pattern="*/*"):
        return sorted((self.data / task / split).glob(pattern))


def means(runs):
    return {figure: fmean(run[figure] for run in runs) for figure in FIGURES}


def by_figure(by_task):
    figures = dict.fromkeys(figure for its in by_task.values() for figure in its)
    return {
        figure: with_mean({task: its[figure] for task, its in by_task.items() if figure in its})
        for figure in figures
    }


if __name__ == "__main__":
    run_checks("inspection", __doc__, Checks, CHECKS)
