"""What the constants of the head and the gates are worth, each changed alone.

    python benchmarks/defaults.py DATA WORK [CHECK...]

Tasks of `hard` are scored on their `pool`, which no test set shares an image with. WORK keeps the
features, so that each image is encoded once. Figures go to results/defaults.json.
"""

from contextlib import nullcontext
from functools import partial
from statistics import mean
from unittest.mock import patch

import torch
from recording import percent, run_checks, with_mean

from diki.backbone.encoder import EMBEDDING, gate_shares
from diki.bench.methods.gaussians import gaussian_of, gaussian_state
from diki.model import examples, gate, ridge

TASKS = ["blood", "pcb", "plankton", "seedlings", "solar"]
CHECKS = ["features", "penalty", "small_classes", "neighbour_gate", "gaussian_gate"]
AS_IT_IS = nullcontext()


class Checks:
    def __init__(self, data, bank):
        self.data, self.bank = data, bank

    def features(self):
        changes = {
            "the embedding": patch.object(examples, "head_shares", embedding_alone),
            "and the mean token": patch.object(examples, "head_shares", gate_shares),
            "all four": AS_IT_IS,
        }
        return under(changes, self.accuracies)

    def penalty(self):
        solves = {value: partial(ridge.solve_for, penalty=value) for value in (0.02, 0.2, 2)}
        changes = {value: patch.object(ridge, "solve_for", new) for value, new in solves.items()}
        return under(changes, self.accuracies)

    def small_classes(self):
        """Every other class has 2 images, and the rest have 16."""

        def recalls():
            found = {"small": [], "large": []}
            for task in TASKS:
                train = self.pairs(task, "train")
                small = sorted({label for _, label in train})[::2]
                kept = [
                    pair for at, pair in enumerate(train) if pair[1] not in small or at % 16 < 2
                ]
                self.learn(task, kept)
                for label, its in self.on_pool(task).per_class.items():
                    found["small" if label in small else "large"].append(100 * its.accuracy)
            return {size: mean(values) for size, values in found.items()}

        return under({"no boost": patch.object(ridge, "_PLENTY", 1), "boost": AS_IT_IS}, recalls)

    def neighbour_gate(self):
        def familiar(task, asked):
            answers = self.bank.predict(self.files(asked, "pool"), task=task)
            return percent(found.familiar for found in answers)

        def shares():
            self.accuracies()
            return own_and_foreign(familiar)

        changes = {f"{n} neighbours": patch.object(gate, "_NEIGHBOURS", n) for n in (1, 3, 8)}
        changes["the embedding"] = patch("diki.model.task.gate_shares", embedding_alone)
        return under(changes, shares)

    def gaussian_gate(self):
        train, pool = (
            {task: torch.from_numpy(self.bank.embed(self.files(task, part))) for task in TASKS}
            for part in ("train", "pool")
        )

        def fitted(embeddings, shrinkage):
            with patch.object(gate, "_SHRINKAGE", shrinkage):
                return gate.GaussianGate.fit(embeddings, torch.arange(len(embeddings)))

        def shares(fit):
            gates = {task: fit(train[task]) for task in TASKS}

            def familiar(task, asked):
                weights = gates[task].weight(gates[task].log_density(pool[asked]))
                return percent(weights >= gates[task].familiar_weight)

            return own_and_foreign(familiar)

        fits = {
            "the authors'": lambda x: gaussian_of(gaussian_state(x, shrink=False)),
            "Ledoit and Wolf's": lambda x: gaussian_of(gaussian_state(x, shrink=True)),
        } | {f"fitted, {s}": partial(fitted, shrinkage=s) for s in (0.1, 0.5, 0.9)}
        return {name: shares(fit) for name, fit in fits.items()}

    def accuracies(self):
        for task in TASKS:
            self.learn(task, self.pairs(task, "train"))
        return self.scored()

    def scored(self):
        return with_mean({task: 100 * self.on_pool(task).accuracy for task in TASKS})

    def learn(self, task, pairs):
        self.bank.learn(pairs, task=task, method="ridge", replace=True)

    def on_pool(self, task):
        return self.bank.evaluate(self.pairs(task, "pool"), task=task)

    def files(self, task, part):
        return sorted((self.data / "hard" / task / part).glob("*/*"))

    def pairs(self, task, part):
        return [(file, file.parent.name) for file in self.files(task, part)]


def embedding_alone(depth):
    """The mean token stays with next to no weight, since a task's file must hold it."""
    return dict.fromkeys(gate_shares(depth), 1e-9) | {EMBEDDING: 1.0}


def under(changes, measure):
    found = {}
    for name, change in changes.items():
        with change:
            found[name] = measure()
    return found


def own_and_foreign(familiar):
    """The percentage of a task's own images that its gate lets in, and of the other tasks'."""
    foreign = [familiar(task, asked) for task in TASKS for asked in TASKS if asked != task]
    return {"own": mean(familiar(task, task) for task in TASKS), "foreign": mean(foreign)}


if __name__ == "__main__":
    run_checks("defaults", __doc__, Checks, CHECKS)
