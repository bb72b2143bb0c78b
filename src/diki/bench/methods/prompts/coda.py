"""CODA-Prompt's components as DIKI's image branch, to ask whether MTIL's tasks gain by sharing."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from diki.backbone.encoder import adapted_pass
from diki.bench.cache import key_of, tensor_key
from diki.bench.images import Images
from diki.bench.methods.base import Candidates, Method, TrainingTask
from diki.bench.methods.gaussians import gaussian_of, gaussian_state
from diki.bench.methods.prompts.components import joined, mixed_rows, new_components
from diki.bench.methods.prompts.prompting import Prompting, split_of
from diki.model.examples import Examples
from diki.model.paper import train_two_towers
from diki.model.training import shuffled_steps


class Coda(Method):
    """Every image mixes all tasks' components, or only its nearest task's. For the studies."""

    @dataclass(frozen=True)
    class Options(Prompting.Options):
        shared: bool = True

    family = "prompts"
    variants: ClassVar[dict[str, dict[str, Any]]] = {"separate": {"shared": False}}

    def learn(self, task: TrainingTask) -> None:
        options, generator = self.options, self.generator()
        split = split_of(self, task)
        earlier = self._all() if options.shared else {}
        new = new_components(self.backbone.image, earlier, True, generator)
        new = {k: v.to(self.backbone.hardware.device).requires_grad_() for k, v in new.items()}
        texts = self.backbone.encode_texts(task.prompts).to(self.backbone.hardware.device)

        def images(of: Examples, rows: Tensor, step: int | None) -> Tensor:
            queries = of.features.embedding
            return self._encode(joined(earlier, new), queries, split.pixels(of, rows), rows)

        train_two_towers(
            split,
            torch.optim.Adam(new.values(), options.learning_rate),
            shuffled_steps(split.rows, options.images_per_step, options.epochs, generator),
            epochs=options.epochs,
            images=images,
            texts=lambda: texts,
        )
        self.save(len(self.taught), new)
        queries = split.examples.features.embedding
        self.save(f"router.{len(self.taught)}", gaussian_state(queries, shrink=True))

    def scores(self, images: Images, candidates: Candidates) -> Tensor:
        queries, stages = images.frozen.embedding, range(len(self.taught))
        routers = [gaussian_of(self.saved(f"router.{stage}")) for stage in stages]
        chosen = torch.stack([router.log_density(queries) for router in routers]).argmax(0)
        embeddings = torch.empty_like(queries)
        for stage in chosen.unique().tolist():
            components = self._all() if self.options.shared else joined(self.saved(stage))
            rows = (chosen == stage).nonzero()[:, 0].tolist()
            key = key_of("coda", tensor_key(components.values()))
            embeddings[rows] = images.encode(
                partial(self._encode, components, queries), rows, key=key
            )
        return embeddings @ self.backbone.encode_texts(candidates.prompts).T

    def trainable_parameters(self) -> int:
        return sum(tensor.numel() for tensor in self._all().values())

    def _all(self) -> dict[str, Tensor]:
        return joined(*map(self.saved, range(len(self.taught))))

    def _encode(
        self, components: Mapping[str, Tensor], queries: Tensor, pixels: Tensor, rows: Any
    ) -> Tensor:
        return adapted_pass(self.backbone.image, pixels, mixed_rows(components, queries[rows]))
