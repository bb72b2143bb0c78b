"""Accuracy, familiarity and calibration with default settings, on the real backbone.

    python benchmarks/accuracy.py DATA WORK [CHECK...]

DATA holds mini/, eurosat-900/ and signs-more/, as docs/accuracy.md describes. Each finished
command is kept in WORK, so a stopped run goes on where it was. Figures go to
benchmarks/results/accuracy.json.

Every task is learned by `diki learn`. Checks that would encode the same test images again and
again (each gate on every task's images; heads without a branch) put the stored tasks to features
that are encoded once.
"""

import argparse
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from statistics import mean
from types import SimpleNamespace

import numpy as np
import torch
from PIL import Image, ImageChops
from sklearn.metrics import roc_auc_score

from diki import defaults
from diki.backbone.model import Backbone
from diki.data.batches import batched, decode_all
from diki.data.sources import read_labelled
from diki.learning.answer import answer
from diki.learning.encoding import Features, frozen_pass
from diki.learning.question import Question
from diki.store.atomic import write_whole
from diki.store.folder import BankFolder
from diki.store.task_file import read_task

TEMPLATES = dict.fromkeys(["caltech101", "cifar100", "sun", "signs", "steel"], "a photo of a {}.")
TEMPLATES |= {
    "dtd": "a photo of a {} texture.",
    "eurosat": "a centered satellite photo of {}.",
    "flowers": "a photo of a {}, a type of flower.",
    "food": "a photo of a {}, a type of food.",
    "mnist": 'a photo of the number: "{}".',
    "pets": "a photo of a {}, a type of pet.",
    "cars": "a photo of a {}, a type of car.",
}
TASKS = sorted(TEMPLATES)
RESULTS = Path(__file__).parent / "results" / "accuracy.json"


class Checks:
    def __init__(self, data, work):
        self.data, self.work = data, work

    def twelve_tasks(self):
        """One bank of 12, asked with no hint."""
        each(lambda task: self.learn("plus", task), TASKS)
        answers = dict(zip(TASKS, each(self.no_hint, TASKS), strict=True))
        right = {t: [is_right(row, t) for row in rows] for t, rows in answers.items()}
        outcomes = np.concatenate(list(right.values()))
        scores = np.array([row["score"] for rows in answers.values() for row in rows])
        named = dict(zip(TASKS, each(self.named, TASKS), strict=True))
        return {
            "named": with_mean(named),
            "no_hint": with_mean({task: 100 * mean(found) for task, found in right.items()}),
            "calibration_error": calibration_error(scores, outcomes),
            "auroc": roc_auc_score(outcomes, scores),
        }

    def gates(self):
        """Each task's gate on every task's test images."""
        gates = {task: self.task("plus", task).gate for task in TASKS}
        passed = {
            (gate, images): gates[gate].closeness(self.features(images)) >= gates[gate].threshold
            for gate in TASKS
            for images in TASKS
        }
        others = {task: [other for other in TASKS if other != task] for task in TASKS}
        by_any = [torch.stack([passed[gate, t] for gate in others[t]]).any(0) for t in TASKS]
        return {
            "own": with_mean({task: share(passed[task, task]) for task in TASKS}),
            "foreign": with_mean({t: mean(share(passed[t, o]) for o in others[t]) for t in TASKS}),
            "foreign_by_any_of_11": mean(map(share, by_any)),
        }

    def ridge(self):
        each(lambda task: self.learn("ridge", task, "--method", "ridge"), TASKS)
        found = {task: self.from_features("ridge", task) for task in TASKS}
        kinds = ("accuracy", "zero_shot")
        return {kind: with_mean({task: found[task][kind] for task in TASKS}) for kind in kinds}

    def new_classes(self):
        """`signs`, then ten more signs as a task of their own, with no hint."""
        self.learn("plus", "signs")
        self.learn("signs", "signs-more", data=self.data / "signs-more/train")
        copied = self.work / "signs/tasks/signs.safetensors"
        copied.write_bytes((self.work / "plus/tasks/signs.safetensors").read_bytes())
        tests = {"signs": self.test("signs"), "signs-more": self.data / "signs-more/test"}
        right = [
            is_right(row, task)
            for task, test in tests.items()
            for row in self.predict(f"signs-{task}", "signs", test)
        ]
        return {"no_hint": 100 * mean(right)}

    def more_data(self):
        self.learn("more", "eurosat", data=self.data / "eurosat-900")
        rows = self.predict("more", "more", self.test("eurosat"), "--task", "eurosat")
        return {"named": 100 * mean(is_right(row, "eurosat") for row in rows)}

    def paper_method(self):
        options = ["--method", "diki", "--learning-rate", "1.25", "--images-per-step", "32"]
        self.learn("paper", "eurosat", *options, "--epochs", "3", data=self.data / "eurosat-900")
        rows = self.predict("paper", "paper", self.test("eurosat"))
        return {
            "no_hint": 100 * mean(is_right(row, "eurosat") for row in rows),
            "familiar": 100 * mean(row["familiar"] for row in rows),
        }

    def precision(self):
        """Learned in the machine's default precision, asked in that and in fp32."""
        exact = self.predict("fp32", "plus", self.test("eurosat"), "--precision", "fp32")
        pairs = zip(self.no_hint("eurosat"), exact, strict=True)
        return {"same_label": 100 * mean(one["label"] == other["label"] for one, other in pairs)}

    def duplicates(self):
        """`ridge`, with every training image there three times."""

        def check(task):
            for file in (self.data / "mini" / task / "train").glob("*/*"):
                folder = self.work / "tripled-images" / task / file.parent.name
                folder.mkdir(parents=True, exist_ok=True)
                for right, down in ((0, 0), (1, 0), (0, 1)):
                    moved = ImageChops.offset(Image.open(file).convert("RGB"), right, down)
                    moved.save(folder / f"{file.stem}-{right}{down}.jpg", quality=95)
            report = self.learn("tripled", task, "--method", "ridge", data=folder.parent)
            return {"reported": 100 * report["accuracy"]} | self.from_features("tripled", task)

        tasks = ["eurosat", "food"]
        return dict(zip(tasks, each(check, tasks), strict=True))

    def few_shots(self):
        """Points gained over zero-shot. At 4 images a class this is `ridge`, without a branch."""
        gains = {}
        for shots, method in ((1, "diki-plus"), (2, "diki-plus"), (4, "ridge")):
            bank, options = f"shots-{shots}", ("--shots", shots, "--method", method)
            each(lambda task, bank=bank, options=options: self.learn(bank, task, *options), TASKS)
            found = {task: self.from_features(bank, task) for task in TASKS}
            gains[shots] = with_mean({t: f["accuracy"] - f["zero_shot"] for t, f in found.items()})
        return gains

    def no_hint(self, task):
        return self.predict(f"no-hint-{task}", "plus", self.test(task))

    def named(self, task):
        """An image that went to its own task has that task's answer. The others are asked again."""
        rows = self.no_hint(task)
        classes = {folder.name for folder in self.test(task).iterdir()}
        settled = [row for row in rows if row["task"] == task and row["label"] in classes]
        if astray := [row["image"] for row in rows if row not in settled]:
            settled += self.predict(f"named-{task}", "plus", *astray, "--task", task)
        return 100 * mean(is_right(row, task) for row in settled)

    def from_features(self, bank, task):
        stored, features = self.task(bank, task), self.features(task)
        question = Question(backbone(), {task: stored}, named=True)
        answers = answer(question, SimpleNamespace(frozen=features))
        truths = torch.tensor(read_labelled(self.test(task)).targets)
        guesses = torch.stack([found.probabilities.argmax() for found in answers])
        return {
            "accuracy": share(guesses == truths),
            "zero_shot": share(question.zero_shot(features.embedding).argmax(1) == truths),
            "familiar": 100 * mean(found.route.familiar for found in answers),
        }

    def features(self, task):
        file = self.work / f"features-{task}.pt"
        if not file.exists():
            images = decode_all(
                read_labelled(self.test(task)).images, backbone().preprocessing, ahead=8
            )
            batches = (
                torch.from_numpy(np.stack([i.pixels for i in b])) for b in batched(images, 8)
            )
            features = Features.join([frozen_pass(backbone().image, batch) for batch in batches])
            torch.save([features.embedding, features.texture], file)
        return Features(*torch.load(file))

    def task(self, bank, name):
        folder = BankFolder(self.work / bank)
        return read_task(folder.file(name), folder.backbone(), backbone().preprocessing)

    def test(self, task):
        return self.data / "mini" / task / "test"

    def learn(self, bank, task, *options, data=None):
        data = data or self.data / "mini" / task / "train"
        template = TEMPLATES[task.removesuffix("-more")]
        arguments = [self.work / bank, data, "--task", task, "--template", template, *options]
        return json.loads(
            self.diki(f"learn-{bank}-{task}", "learn", *arguments, "--replace", "--json")
        )

    def predict(self, key, bank, *arguments):
        output = self.diki(
            f"predict-{key}", "predict", self.work / bank, *arguments, "--format", "jsonl"
        )
        return [json.loads(line) for line in output.splitlines()]

    def diki(self, key, *arguments):
        kept = self.work / "outputs" / key
        if not kept.exists():
            command = [sys.executable, "-m", "diki", *map(str, arguments)]
            alone = os.environ | {"OMP_NUM_THREADS": "1"}  # `each` runs one command a core
            done = subprocess.run(command, stdout=subprocess.PIPE, env=alone, check=True)
            write_whole(kept, done.stdout)
        return kept.read_text()


@cache
def backbone():
    return Backbone.load(defaults.BACKBONE)


def each(function, items):
    with ThreadPoolExecutor(min(os.cpu_count(), 8)) as pool:
        return list(pool.map(function, items))


def is_right(row, task):
    return row["task"] == task and row["label"] == Path(row["image"]).parent.name


def share(outcomes):
    return 100 * outcomes.float().mean().item()


def with_mean(by_task):
    return {"mean": mean(by_task.values())} | by_task


def calibration_error(scores, outcomes, bins=15):
    place = np.minimum((scores * bins).astype(int), bins - 1)
    return np.abs(np.bincount(place, scores - outcomes)).sum() / len(scores)


def main():
    names = ["twelve_tasks", "gates", "ridge", "new_classes", "more_data", "paper_method"]
    names += ["precision", "duplicates", "few_shots"]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("checks", nargs="*", help=f"any of: {', '.join(names)}")
    given = parser.parse_args()
    for name in given.checks or names:
        figures = json.dumps(getattr(Checks(given.data, given.work), name)())
        results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
        results[name] = json.loads(figures, parse_float=lambda text: round(float(text), 3))
        write_whole(RESULTS, json.dumps(results, indent=2).encode() + b"\n")
        print(name, json.dumps(results[name]), flush=True)


if __name__ == "__main__":
    main()
