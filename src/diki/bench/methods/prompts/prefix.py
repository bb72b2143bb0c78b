"""The baseline of DIKI's ablation: its rows and its router, with prepending for the branch."""

from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor

from diki.bench.methods.gaussians import gaussian_of, gaussian_state
from diki.bench.methods.prompts.dualprompt import DualPrompt
from diki.bench.methods.prompts.prompting import Prompts


class Prefix(DualPrompt):
    """A prefix for each task, chosen by DIKI's Gaussians. For the studies."""

    @dataclass(frozen=True)
    class Options(DualPrompt.Options):
        zero_start: bool = False
        shrink: bool = False

    variants: ClassVar[dict[str, dict[str, Any]]] = {"zero": {"zero_start": True}}

    def bound(self, part: str) -> float:
        return 0.0 if part == "values" and self.options.zero_start else 1.0

    def fit_router(self, embeddings: Tensor) -> dict[str, Tensor]:
        return gaussian_state(embeddings, shrink=self.options.shrink)

    def affinity(self, saved: Prompts, embeddings: Tensor) -> Tensor:
        return gaussian_of(saved, "router.").log_density(embeddings)
