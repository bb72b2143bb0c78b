"""RAIL (Xu et al., "Advancing Cross-domain Discriminability in Continual Learning of
Vision-Language Models")."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from diki.bench.images import Images
from diki.bench.methods.base import Candidates, Method, TrainingTask
from diki.data.labels import distinct_labels
from diki.errors import UsageError

_MOST_DUAL_IMAGES = 30_000  # its kernel matrix then takes 7 GB
_CHUNK = 2048


class Rail(Method):
    """One ridge regression over every class so far, fused with zero-shot."""

    @dataclass(frozen=True)
    class Options:
        primal: bool = False
        gamma: float = 0.1
        penalty: float = 0.001
        hidden: int = 15_000  # random features of the primal form
        fusion: float = 0.8

    variants: ClassVar[dict[str, dict[str, Any]]] = {"primal": {"primal": True, "penalty": 0.1}}

    def learn(self, task: TrainingTask) -> None:
        classes = self._classes(task)
        targets = Candidates(classes, task.template).positions(task.classes)[task.targets]
        fit = self._fit_primal if self.options.primal else self._fit_dual
        system, wanted = fit(task.images.frozen.embedding, targets, len(classes))
        system.diagonal().add_(self.options.penalty)
        self.state["weights"] = torch.linalg.solve(system, wanted)

    def scores(self, images: Images, candidates: Candidates) -> Tensor:
        """p if zero-shot picks an unlearned label, else 0.2·p + 0.8·r, with r = 0 if unlearned."""
        guess = (100 / self.backbone.scale * self.zero_shot(images, candidates)).softmax(1)
        places = candidates.positions(self._classes())
        ridge = torch.zeros_like(guess)
        ridge[:, places[places >= 0]] = self.ridge_scores(images.frozen.embedding)[:, places >= 0]
        fused = (1 - self.options.fusion) * guess + self.options.fusion * ridge
        return torch.where(torch.isin(guess.argmax(1, keepdim=True), places), fused, guess)

    def ridge_scores(self, embeddings: Tensor) -> Tensor:
        expand = self._random_features if self.options.primal else self._kernel
        return torch.cat(
            [expand(x) @ self.state["weights"] for x in embeddings.split(_CHUNK)]
        ).float()

    def trainable_parameters(self) -> int:
        return self.state["weights"].numel()

    def _fit_dual(self, x: Tensor, targets: Tensor, classes: int) -> tuple[Tensor, Tensor]:
        """α = (K + λI)⁻¹Y, over every feature so far."""
        for name, new in (("features", x), ("targets", targets)):
            self.state[name] = torch.cat([self.state.get(name, new[:0]), new])
        if len(self.state["targets"]) > _MOST_DUAL_IMAGES:
            raise UsageError(
                f"RAIL's dual form takes at most {_MOST_DUAL_IMAGES:,} images. Use rail-primal."
            )
        return self._kernel(self.state["features"]), F.one_hot(
            self.state["targets"], classes
        ).double()

    def _fit_primal(self, x: Tensor, targets: Tensor, classes: int) -> tuple[Tensor, Tensor]:
        """W = (ΦᵀΦ + λI)⁻¹ΦᵀY, with both sums carried from task to task."""
        hidden = self.options.hidden
        if "projection" not in self.state:
            draw = torch.rand(x.shape[1], hidden, generator=self.generator())
            self.state["projection"] = (2 * draw - 1) / x.shape[1] ** 0.5
            self.state["gram"] = torch.zeros(hidden, hidden, dtype=torch.float64)
            self.state["moments"] = torch.zeros(hidden, 0, dtype=torch.float64)
        moments = F.pad(self.state["moments"], (0, classes - self.state["moments"].shape[1]))
        for rows, wanted in zip(x.split(_CHUNK), targets.split(_CHUNK), strict=True):
            expanded = self._random_features(rows)
            self.state["gram"].addmm_(expanded.T, expanded)
            moments.index_add_(1, wanted, expanded.T)
        self.state["moments"] = moments
        return self.state["gram"].clone(), moments

    def _kernel(self, x: Tensor) -> Tensor:
        """exp(−γ‖x − x'‖²), for unit vectors."""
        cosines = x.double() @ self.state["features"].double().T
        return cosines.sub_(1).mul_(2 * self.options.gamma).exp_()

    def _random_features(self, x: Tensor) -> Tensor:
        return (x @ self.state["projection"]).relu().double()

    def _classes(self, *new: TrainingTask) -> tuple[str, ...]:
        return distinct_labels(name for task in (*self.taught, *new) for name in task.classes)
