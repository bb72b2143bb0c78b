from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from diki.bench.images import Images
from diki.bench.methods.base import Candidates, Method, TrainingTask


class LinearProbe(Method):
    """A logistic regression on frozen features for each task.

    Zero-shot picks a label. If some task taught it, that task's probe has the last word.
    """

    @dataclass(frozen=True)
    class Options:
        inverse_penalty: float = 100.0  # scikit-learn's C

    def learn(self, task: TrainingTask) -> None:
        features, targets = task.images.frozen.embedding.double(), task.targets
        weights = features.new_zeros(len(task.classes), features.shape[1], requires_grad=True)
        bias = features.new_zeros(len(task.classes), requires_grad=True)
        solver = torch.optim.LBFGS([weights, bias], max_iter=1000, line_search_fn="strong_wolfe")

        def loss() -> Tensor:
            """C·Σ cross-entropy + ½‖W‖², divided by C·n."""
            solver.zero_grad()
            penalty = weights.square().sum() / (2 * self.options.inverse_penalty * len(targets))
            total = F.cross_entropy(F.linear(features, weights, bias), targets) + penalty
            total.backward()
            return total.detach()

        solver.step(loss)
        self.save(len(self.taught), {"weights": weights.float(), "bias": bias.float()})

    def scores(self, images: Images, candidates: Candidates) -> Tensor:
        scores = self.zero_shot(images, candidates)
        picked = scores.argmax(1)
        places = [candidates.positions(task.classes) for task in self.taught]
        # Where tasks share a label, the one that covers the most candidates goes last and wins.
        for stage in sorted(range(len(places)), key=lambda stage: (places[stage] >= 0).sum()):
            probe, asked = self.saved(stage), places[stage] >= 0
            rows = torch.isin(picked, places[stage]).nonzero()
            logits = F.linear(images.frozen.embedding[rows[:, 0]], probe["weights"], probe["bias"])
            scores[rows[:, 0]] = -torch.inf
            scores[rows, places[stage][asked]] = logits[:, asked]
        return scores
