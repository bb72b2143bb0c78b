"""How far the figures, thresholds, novelty, suspects and suggestions of `ridge` can be trusted.

    python benchmarks/trust.py DATA WORK [CHECK...]

DATA holds the folders that benchmarks/README.md describes. WORK keeps the features, so that each
image is encoded once. Figures go to results/trust.json.
"""

import random
from collections import defaultdict
from pathlib import Path
from statistics import mean

import numpy as np
from PIL import Image, ImageOps
from recording import percent, run_checks
from sklearn.metrics import roc_auc_score

HARD = ["blood", "pcb", "plankton", "seedlings", "solar", "tiles"]
MINI_6 = ["eurosat", "food", "signs", "pets", "dtd", "cars"]
MINI = [*MINI_6, "caltech101", "cifar100", "flowers", "mnist", "sun", "steel"]
SETS = {"mini-6": MINI_6, "hard": HARD}
SEEDS = range(5)
CHECKS = ["intervals", "copies", "acceptance", "novelty", "one_class", "audit", "suggest"]


class Checks:
    def __init__(self, data, bank):
        self.data, self.bank = data, bank

    def intervals(self):
        found = {task: self.beside_test(task, self.train(task)) for task in (*HARD, *MINI)}
        inside = [each["low"] <= each["test"] <= each["high"] for each in found.values()]
        return {"inside": sum(inside)} | found

    def copies(self):
        """Each training image is replaced by three copies, under names that say nothing."""
        kinds = {"one change each": one_change, "all changes at once": all_changes}
        return {
            kind: {
                task: self.beside_test(task, copied(self.pairs(task, "train"), change))
                for task in ("food", "pets", "pcb", "dtd", "seedlings", "signs")
            }
            for kind, change in kinds.items()
        }

    def acceptance(self):
        """At 0.9. A label falls short if fewer of its accepted test answers are right."""
        shares, by_label = {}, defaultdict(list)
        for task in (*MINI_6, *HARD):
            self.learn(self.train(task))
            test = self.pairs(task, "test")
            answers = self.predict(test, min_accuracy=0.9)
            shares[task] = percent(each.accepted for each in answers)
            for found, (_, label) in zip(answers, test, strict=True):
                if found.accepted:
                    by_label[f"{task}: {found.label}"].append(found.label == label)
        return {
            "accepted": by_set(shares),
            "right_pooled": percent(each for right in by_label.values() for each in right),
            "labels": len(by_label),
            "short": {name: percent(its) for name, its in by_label.items() if percent(its) < 90},
        }

    def novelty(self):
        """A quarter of the classes is never taught."""

        def auroc(task, draw):
            train, test = self.pairs(task, "train"), self.pairs(task, "test")
            classes = sorted({label for _, label in train})
            untaught = draw.sample(classes, round(len(classes) / 4))
            self.learn([pair for pair in train if pair[1] not in untaught])
            novelties = [found.novelty for found in self.predict(test)]
            return 100 * roc_auc_score([label in untaught for _, label in test], novelties)

        return over_seeds(auroc)

    def one_class(self):
        """One class is taught, and the task's other classes should be unknown."""
        found = {}
        for task, good in (("tiles", "no defect"), ("steel", "crazing"), ("eurosat", "Forest")):
            test = self.pairs(task, "test")
            self.learn([pair for pair in self.pairs(task, "train") if pair[1] == good])
            answers, own = self.predict(test), np.array([label == good for _, label in test])
            familiar = np.array([each.familiar for each in answers])
            found[task] = {
                "auroc": 100 * roc_auc_score(~own, [each.novelty for each in answers]),
                "own_familiar": percent(familiar[own]),
                "others_unknown": percent(~familiar[~own]),
            }
        return found

    def audit(self):
        """A tenth of the labels is changed to another class. How many are in the top 15%?"""

        def caught(task, draw):
            labels = dict(self.pairs(task, "train"))
            classes = set(labels.values())
            flipped = draw.sample(list(labels), round(len(labels) / 10))
            labels |= {file: draw.choice(sorted(classes - {labels[file]})) for file in flipped}
            self.learn(list(labels.items()))
            suspects = self.bank.audit("task", top=round(0.15 * len(labels)))
            return percent([str(file) in {each.image for each in suspects} for file in flipped])

        return over_seeds(caught)

    def suggest(self):
        """From 2 labels a class to 6 in four rounds. The pile is the other training images."""

        def accuracy(task, draw, *, at_random):
            pile = dict(self.pairs(task, "train") + self.pairs(task, "pool"))
            classes = sorted(set(pile.values()))
            first = [draw.sample([f for f in pile if pile[f] == name], 2) for name in classes]
            self.learn([(file, pile.pop(file)) for files in first for file in files])
            for _ in range(4):
                if at_random:
                    batch = draw.sample(list(pile), len(classes))
                else:
                    picks = self.bank.suggest("task", list(pile), top=len(classes))
                    batch = [Path(each.image) for each in picks]
                self.bank.update("task", [(file, pile.pop(file)) for file in batch])
            return 100 * self.bank.evaluate(self.pairs(task, "test"), task="task").accuracy

        return {
            "at_random": over_seeds(lambda *given: accuracy(*given, at_random=True)),
            "suggested": over_seeds(lambda *given: accuracy(*given, at_random=False)),
        }

    def beside_test(self, task, train):
        report = self.learn(train)
        result = self.bank.evaluate(self.pairs(task, "test"), task="task")
        low, high = report.accuracy_interval
        shares = {"reported": report.accuracy, "low": low, "high": high, "test": result.accuracy}
        shares["familiar"] = result.familiar_share
        return {key: 100 * share for key, share in shares.items()} | {"groups": report.groups}

    def learn(self, data):
        return self.bank.learn(data, task="task", method="ridge", replace=True)

    def predict(self, pairs, **options):
        return self.bank.predict([file for file, _ in pairs], task="task", **options)

    def train(self, task):
        grouped = self.data / "hard/tiles/train-groups.csv"
        return grouped if task == "tiles" else self.pairs(task, "train")

    def pairs(self, task, split):
        folder = self.data / ("hard" if task in HARD else "mini") / task / split
        return [(file, file.parent.name) for file in sorted(folder.glob("*/*"))]


def copied(pairs, change):
    draw = random.Random(0)
    pictures = ((Image.open(file).convert("RGB"), label) for file, label in pairs)
    return [(change(picture, n, draw), label) for picture, label in pictures for n in range(3)]


def one_change(picture, number, draw):
    """Mirrored, or turned by 3 to 8 degrees, or cropped to 85%."""
    if number == 1:
        return picture.rotate(draw.choice((-1, 1)) * draw.uniform(3, 8), Image.Resampling.BICUBIC)
    return cropped(picture, 0.85, draw) if number else ImageOps.mirror(picture)


def all_changes(picture, number, draw):
    """Perhaps mirrored, then turned by up to 15 degrees, then cropped to 80 to 100%."""
    picture = ImageOps.mirror(picture) if draw.random() < 0.5 else picture
    picture = picture.rotate(draw.uniform(-15, 15), Image.Resampling.BICUBIC)
    return cropped(picture, draw.uniform(0.8, 1), draw)


def cropped(picture, share, draw):
    left, top = (draw.uniform(0, 1 - share) * side for side in picture.size)
    return picture.crop((left, top, left + share * picture.width, top + share * picture.height))


def over_seeds(measure):
    tasks = (*MINI_6, *HARD)
    return by_set({t: mean(measure(t, random.Random(seed)) for seed in SEEDS) for t in tasks})


def by_set(by_task):
    return {name: mean(by_task[task] for task in tasks) for name, tasks in SETS.items()} | by_task


if __name__ == "__main__":
    run_checks("trust", __doc__, Checks, CHECKS)
