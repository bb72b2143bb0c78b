"""What the prompt methods share on a vision-language model.

Each task trains prompts of its own in both towers, with DIKI's data, epochs and validation. There
is no gate: an image gets the nearest task's prompts at full strength, whatever its domain.
"""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from diki.backbone.model import Tokens
from diki.backbone.tower import Rows, RowsByBlock, Tower
from diki.bench.cache import key_of, tensor_key
from diki.bench.images import Images
from diki.bench.methods.base import Candidates, Method, TrainingTask
from diki.model.groups import find_groups
from diki.model.learn import read_examples
from diki.model.paper import train_two_towers
from diki.model.pictures import Pictures
from diki.model.training import Settings, Split, shuffled_steps

Prompts = Mapping[str, Tensor]  # `<tower>.tokens`, or `<tower>.keys` and `<tower>.values`; a `key`


class Prompting(Method):
    @dataclass(frozen=True)
    class Options:
        epochs: int = 10
        images_per_step: int = 128
        learning_rate: float = 0.01  # Adam's

    family = "prompts"

    @abstractmethod
    def shapes(self, tower: Tower) -> dict[str, tuple[int, ...]]:
        """The prompts that one tower gets."""

    def new_prompts(self, generator: torch.Generator) -> dict[str, Tensor]:
        towers: dict[str, Tower] = {"image": self.backbone.image, "text": self.backbone.text}
        return {
            f"{name}.{part}": (2 * torch.rand(shape, generator=generator) - 1) * self.bound(part)
            for name, tower in towers.items()
            for part, shape in self.shapes(tower).items()
        }

    def bound(self, part: str) -> float:
        """Prompts start uniform within this."""
        return 1.0

    def fit_router(self, embeddings: Tensor) -> dict[str, Tensor]:
        """What picks this task later, if it is not trained with the prompts."""
        return {}

    def affinity(self, saved: Prompts, embeddings: Tensor) -> Tensor:
        """How well each image fits the task. By default, the cosine to its learned key."""
        return embeddings @ F.normalize(saved["key"], dim=0)

    def learn(self, task: TrainingTask) -> None:
        backbone, options, generator = self.backbone, self.options, self.generator()
        split = split_of(self, task)
        queries = split.examples.features.embedding.to(backbone.hardware.device)
        router = self.fit_router(split.examples.features.embedding)
        prompts = self.new_prompts(generator)
        if not router:
            prompts["key"] = F.normalize(torch.randn(queries.shape[1], generator=generator), dim=0)
        prompts = {k: v.to(queries.device).requires_grad_() for k, v in prompts.items()}
        tokens = backbone.tokenize(task.prompts)
        train_two_towers(
            split,
            torch.optim.Adam(prompts.values(), options.learning_rate),
            shuffled_steps(split.rows, options.images_per_step, options.epochs, generator),
            epochs=options.epochs,
            images=lambda of, rows, _: self.images(prompts, split.pixels(of, rows)),
            texts=lambda: self.texts(prompts, tokens),
            penalty=None if router else lambda rows: key_loss(queries[rows], prompts["key"]),
        )
        self.save(len(self.taught), prompts | {f"router.{k}": v for k, v in router.items()})

    def scores(self, images: Images, candidates: Candidates) -> Tensor:
        tasks = [self.saved(stage) for stage in range(len(self.taught))]
        chosen = torch.stack([self.affinity(t, images.frozen.embedding) for t in tasks]).argmax(0)
        tokens = self.backbone.tokenize(candidates.prompts)
        scores = torch.empty(len(images), len(candidates.labels))
        for stage in chosen.unique().tolist():
            prompts, rows = tasks[stage], (chosen == stage).nonzero()[:, 0].tolist()
            key = key_of("prompts", tensor_key(prompts[name] for name in sorted(prompts)))
            embeddings = images.encode(partial(self.images, prompts), rows, key=key)
            scores[rows] = embeddings @ self.texts(prompts, tokens).cpu().T
        return scores

    def trainable_parameters(self) -> int:
        return sum(tensor.numel() for name, tensor in self.state.items() if ".router." not in name)

    def images(self, prompts: Prompts, pixels: Tensor, rows: object = None) -> Tensor:
        tower = self.backbone.image
        x, first = tower.embed(pixels), int(tower.class_token is not None)
        extra = prompts.get("image.tokens", x[0, :0])
        x = tower.run(insert(x, extra, first), prefix=prefix_of(prompts, "image"))
        return F.normalize(tower.pool(torch.cat([x[:, :first], x[:, first + len(extra) :]], dim=1)))

    def texts(self, prompts: Prompts, tokens: Tokens) -> Tensor:
        tower = self.backbone.text

        def encode(ids: Tensor, ends: Tensor) -> Tensor:
            x = tower.embed(ids)
            extra = prompts.get("text.tokens", x[0, :0])
            if tower.causal:  # after the start token; the end token moves back
                x, ends = insert(x, extra, 1), ends + len(extra)
            else:  # SigLIP's zero-shot falls to chance without its padding, so they add to it
                x = x + F.pad(extra.to(x), (0, 0, x.shape[1] - len(extra) - 1, 1))
            return F.normalize(tower.pool(tower.run(x, prefix=prefix_of(prompts, "text")), ends))

        return self.backbone.in_text_batches(encode, tokens)


def split_of(method: Method, task: TrainingTask) -> Split:
    """Read and split a task's images as the paper's method does."""
    setup = method.setup
    pictures, settings = (
        Pictures(setup.encoder, setup.progress),
        Settings.of("diki", seed=setup.seed),
    )
    view, depth = setup.backbone.preprocessing, setup.backbone.depth
    examples, val, _ = read_examples(pictures, task.train, task.val, settings, view)
    return Split.of(pictures, find_groups(examples, examples.head_shares(depth))[0], val)


def insert(x: Tensor, tokens: Tensor, at: int) -> Tensor:
    """`tokens`, shared or one set an image, before position `at`."""
    return torch.cat([x[:, :at], tokens.to(x).expand(len(x), -1, -1), x[:, at:]], dim=1)


def prefix_of(prompts: Prompts, tower: str) -> RowsByBlock:
    pairs = zip(prompts.get(f"{tower}.keys", ()), prompts.get(f"{tower}.values", ()), strict=True)
    return {block: Rows(keys, values) for block, (keys, values) in enumerate(pairs)}


def key_loss(queries: Tensor, key: Tensor) -> Tensor:
    """Σ (1 − cos(q, key)) over unit queries."""
    return (1 - queries @ F.normalize(key, dim=0)).sum()
