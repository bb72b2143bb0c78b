"""Accuracy, familiarity and calibration with default settings, through the command line.

    python benchmarks/accuracy.py DATA WORK [CHECK...] [--method M] [--task NAME ...]

DATA holds the folders that benchmarks/README.md describes. WORK keeps what this version of the code
has finished, so a stopped run goes on where it was. Figures go to results/accuracy-METHOD.json.
"""

import argparse
import json
import shutil
from pathlib import Path

import numpy as np
from commands import Commands
from recording import percent, record, with_mean
from sklearn.metrics import roc_auc_score

from diki.backbone.hardware import Hardware
from diki.bench.cache import code_key
from diki.bench.protocol import load_protocol
from diki.data.labels import DEFAULT_TEMPLATE

TEMPLATES = {task.name: task.template or DEFAULT_TEMPLATE for task in load_protocol("mini").tasks}
CHECKS = ["named", "no_hint", "gates", "new_classes", "more_data", "few_shots"]
CHECKS += ["precision", "defaults_no_hint", "hard", "in_steps"]


class Checks:
    def __init__(self, run, data, work, method, tasks):
        self.data, self.work, self.method, self.tasks = (
            data,
            work / code_key() / method,
            method,
            tasks,
        )
        self.run = run

    def named(self):
        self.learn("bank", self.tasks)
        return self.evaluate("bank", self.tasks)

    def no_hint(self):
        """All 12 tasks in one bank. An answer is right if both its task and its label are."""
        self.learn("bank", TEMPLATES)
        answers = self.predict(("bank", self.test(task)) for task in TEMPLATES)
        right = {t: rightness(rows, t) for t, rows in zip(TEMPLATES, answers, strict=True)}
        outcomes = np.concatenate(list(right.values()))
        scores = np.array([row["score"] for rows in answers for row in rows])
        return {
            "accuracy": with_mean({task: percent(found) for task, found in right.items()}),
            "calibration_error": calibration_error(scores, outcomes),
            "auroc": roc_auc_score(outcomes, scores),
        }

    def gates(self):
        """Each task's gate on every test image. `ridge` has the very gates of `diki-plus`."""
        self.learn("bank", TEMPLATES)
        tests = list(map(self.test, TEMPLATES))
        answers = self.predict(("bank", *tests, "--task", task) for task in TEMPLATES)
        passed = np.array([[row["familiar"] for row in rows] for rows in answers])
        sources = np.array([Path(row["image"]).parts[-4] for row in answers[0]])
        own = np.array(list(TEMPLATES))[:, None] == sources
        gates = list(zip(TEMPLATES, passed, own, strict=True))
        return {
            "own": with_mean({task: percent(row[its]) for task, row, its in gates}),
            "foreign": with_mean({task: percent(row[~its]) for task, row, its in gates}),
            "foreign_by_any_of_11": percent((passed & ~own).any(0)),
        }

    def new_classes(self):
        """`signs`, then ten more signs as a task of their own, with no hint."""
        self.learn("bank", ["signs"])
        self.learn("signs", ["signs-more"], data=lambda _: self.data / "signs-more/train")
        shutil.copy(self.work / "bank/tasks/signs.safetensors", self.work / "signs/tasks")
        old, new = self.predict(
            ("signs", test) for test in (self.test("signs"), self.data / "signs-more/test")
        )
        return {"no_hint": percent(rightness(old, "signs") + rightness(new, "signs-more"))}

    def more_data(self):
        self.learn("more", ["eurosat"], data=lambda _: self.data / "eurosat-900")
        return self.evaluate("more", ["eurosat"])

    def few_shots(self):
        """Points gained over zero-shot."""
        gains = {}
        for shots in (1, 2, 4):
            self.learn(f"shots-{shots}", self.tasks, "--shots", shots)
            results = self.evaluate(f"shots-{shots}", self.tasks).items()
            gains[shots] = with_mean({t: r["accuracy"] - r["zero_shot"] for t, r in results})
        return gains

    def precision(self):
        """Learned in bf16, and asked in both precisions."""
        self.learn("bf16", ["eurosat"], "--precision", "bf16")
        answers = self.predict(
            ("bf16", self.test("eurosat"), "--precision", asked) for asked in ("bf16", "fp32")
        )
        pairs = zip(*answers, strict=True)
        return {"same_label": percent([one["label"] == other["label"] for one, other in pairs])}

    def defaults_no_hint(self):
        """Three tasks in one bank, with no option but the method, and so the default template."""
        tasks, bank = ["eurosat", "signs", "pcb"], self.work / "defaults"
        options = ["--method", self.method, "--replace"]
        self.run(["learn", bank, self.train(task), "--task", task, *options] for task in tasks)
        *answers, foreign = self.predict(("defaults", self.test(t)) for t in [*tasks, "pets"])
        named = self.evaluate("defaults", tasks)
        found = {
            task: named[task] | {"no_hint": percent(rightness(rows, task))}
            for task, rows in zip(tasks, answers, strict=True)
        }
        return found | {"pets_familiar": percent([row["familiar"] for row in foreign])}

    def hard(self):
        tasks = sorted(folder.name for folder in (self.data / "hard").iterdir())
        self.learn("hard", tasks)
        return self.evaluate("hard", tasks)

    def in_steps(self):
        """Every other class first. Its images are then deleted, and an update adds the rest."""
        tasks = ["signs", "eurosat", "pcb"]

        def half(task, first):
            root = self.work / f"half-{first}" / task
            for folder in sorted(self.train(task).iterdir())[first::2]:
                shutil.copytree(folder, root / folder.name, dirs_exist_ok=True)
            for folder in root.iterdir():
                folder.chmod(0o755)
            return root

        self.learn("steps", tasks, data=lambda task: half(task, 0))
        shutil.rmtree(self.work / "half-0")
        self.run(["update", self.work / "steps", task, half(task, 1)] for task in tasks)
        return self.evaluate("steps", tasks)

    def train(self, task):
        return self.data / ("mini" if task in TEMPLATES else "hard") / task / "train"

    def test(self, task):
        return self.train(task).with_name("test")

    def learn(self, bank, tasks, *options, data=None):
        def command(task):
            train = data(task) if data else self.train(task)
            template = TEMPLATES.get(task.removesuffix("-more"), DEFAULT_TEMPLATE)
            named = ["--task", task, "--template", template, "--method", self.method]
            return ["learn", self.work / bank, train, *named, *options, "--replace"]

        self.run(map(command, tasks))

    def evaluate(self, bank, tasks):
        commands = (["evaluate", self.work / bank, self.test(t), "--task", t] for t in tasks)
        results = map(json.loads, self.run([*command, "--json"] for command in commands))
        keys = {"accuracy": "accuracy", "zero_shot": "zero_shot_accuracy"}
        keys["familiar"] = "familiar_share"
        return {
            task: {ours: 100 * result[key] for ours, key in keys.items()}
            for task, result in zip(tasks, results, strict=True)
        }

    def predict(self, questions):
        outputs = self.run(
            ["predict", self.work / bank, *rest, "--format", "jsonl"] for bank, *rest in questions
        )
        return [list(map(json.loads, output.splitlines())) for output in outputs]


def rightness(rows, task):
    return [row["task"] == task and row["label"] == Path(row["image"]).parent.name for row in rows]


def calibration_error(scores, outcomes, bins=15):
    place = np.minimum((scores * bins).astype(int), bins - 1)
    return np.abs(np.bincount(place, scores - outcomes)).sum() / len(scores)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("checks", nargs="*", help=f"any of: {', '.join(CHECKS)}")
    parser.add_argument("--method", default="diki-plus", choices=["diki-plus", "ridge", "diki"])
    parser.add_argument("--task", action="append", help="for named and few_shots")
    given = parser.parse_args()
    commands = Commands(given.work)
    tasks = given.task or list(TEMPLATES)
    checks = Checks(commands.run, given.data, given.work, given.method, tasks)
    with commands.pool:
        for name in given.checks or CHECKS:
            record(f"accuracy-{given.method}", name, getattr(checks, name)(), Hardware.choose())


if __name__ == "__main__":
    main()
