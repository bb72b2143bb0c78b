"""The same keys and values, prepended or as residual attention, with nothing else changed."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from statistics import fmean
from typing import Any, Literal

import torch
import torch.nn.functional as F
from safetensors.torch import load, save
from torch import Tensor

from diki.backbone.encoder import Adaptation
from diki.backbone.model import Tokens
from diki.backbone.tower import Branch, RowsByBlock
from diki.bench.images import Images
from diki.bench.methods.base import Candidates, Method, Setup, TrainingTask, counted_steps
from diki.errors import UsageError
from diki.model.gate import GaussianGate
from diki.model.paper import TEXT_WEIGHTS, branched_texts, image_text_losses, interpolated_cosines
from diki.model.training import cosine, train

_DEPTH = 8


class EitherForm(Method):
    """DIKI's keys and values in either form, trained by Adam. For the study interference.

    For one seed, every arm has the same keys and meets the images in the same order. The last step
    is kept. An image goes to the task under whose Gaussian it is likeliest.
    """

    @dataclass(frozen=True)
    class Options:
        residual: bool = False
        zero_start: bool = False
        gate: Literal["none", "coded", "fitted"] = "none"  # the authors', or that of `diki learn`
        soft: bool = False  # the gate weighs a branch, as in DIKI. Otherwise it is on or off
        steps: int = 112
        images_per_step: int = 4
        learning_rate: float = 0.03

    def __init__(self, setup: Setup, options: Options):
        super().__init__(setup, options)
        if options.soft and not options.residual:
            raise UsageError("A prefix is either there or not, so its gate cannot be soft.")
        self._gates: list[GaussianGate] = []

    def learn(self, task: TrainingTask) -> None:
        training = asdict(self.options) | {"gate": None, "soft": None}
        key = [training, self.generator().initial_seed(), task.prompts, task.images.key]
        self.save(len(self.taught), load(self.setup.cache.remembered(key, lambda: self._fit(task))))

    def scores(self, images: Images, candidates: Candidates) -> Tensor:
        self._gates += map(self._gate, self.taught[len(self._gates) :])
        frozen, gates = images.frozen.embedding, self._gates
        density, chosen = torch.stack([gate.log_density(frozen) for gate in gates]).max(0)
        scores = self.zero_shot(images, candidates) / self.backbone.scale
        for stage, gate in enumerate(gates):
            weights = gate.weight(density)
            if self.options.gate == "none":
                weights = torch.ones_like(weights)
            elif not self.options.soft:
                weights = (weights >= gate.familiar_weight).float()
            if (
                rows := ((chosen == stage) & (weights >= gate.least_weight))
                .nonzero()[:, 0]
                .tolist()
            ):
                scores[rows] = self._cosines(stage, images, rows, weights[rows], candidates.prompts)
        return scores

    def measurements(self) -> dict[str, Any]:
        """Each task's mean loss in each quarter of its steps, which shows whether they sufficed."""
        by_step = [self.state[f"{stage}.losses"] for stage in range(len(self.taught))]
        losses = [[float(part.mean()) for part in its.chunk(4)] for its in by_step]
        return {"losses": losses, "training_loss": fmean(its[-1] for its in losses)}

    def trainable_parameters(self) -> int:
        return sum(tensor.numel() for name, tensor in self.state.items() if "losses" not in name)

    def _fit(self, task: TrainingTask) -> bytes:
        options, backbone, generator = self.options, self.backbone, self.generator()
        bound = 0.0 if options.zero_start else 1.0
        image = Branch.new(backbone.image, _DEPTH, generator, value_bound=bound)
        text = Branch.new(backbone.text, _DEPTH, generator, value_bound=bound)
        tokens, targets = backbone.tokenize(task.prompts), task.targets
        steps = counted_steps(len(targets), options.images_per_step, options.steps, generator)

        def losses(step: int, share: Tensor) -> Iterator[Tensor]:
            batches = (
                (self._images(image, task.images.pixels(rows.tolist())), targets[rows])
                for rows in share.split(backbone.hardware.batch_size)
            )
            return image_text_losses(self._texts(text, tokens), batches, backbone.scale)

        means = train(
            torch.optim.Adam([*image.parameters, *text.parameters], options.learning_rate),
            losses,
            steps,
            backbone.hardware,
            schedule=cosine(len(steps)),
            progress=self.setup.progress,
        )
        tensors = {"losses": torch.tensor(means)}
        for name, trained in (("image", image.snapshot()), ("text", text.snapshot())):
            tensors |= {f"{name}.keys": trained.keys, f"{name}.values": trained.values}
        return save(tensors)

    def _gate(self, task: TrainingTask) -> GaussianGate:
        embeddings = task.images.frozen.embedding
        if self.options.gate == "coded":
            return GaussianGate.of(embeddings)
        return GaussianGate.fit(embeddings, torch.arange(len(embeddings)))

    def _cosines(
        self, stage: int, images: Images, rows: list[int], weights: Tensor, prompts: list[str]
    ) -> Tensor:
        image, text = (
            Branch(tuple(range(len(saved["keys"]))), saved["keys"], saved["values"])
            for saved in (self.saved(f"{stage}.image"), self.saved(f"{stage}.text"))
        )
        if not self.options.residual:
            key = f"prefix {image.fingerprint()}"
            found = images.encode(lambda pixels, _: self._images(image, pixels), rows, key=key)
            return found @ self._texts(text, self.backbone.tokenize(prompts)).cpu().T
        pairs = zip(rows, weights.tolist(), strict=True)
        found = images.adapted([Adaptation(row, image, weight) for row, weight in pairs])
        frozen = self.backbone.encode_texts(prompts)
        texts = branched_texts(self.backbone, text, TEXT_WEIGHTS, prompts, frozen)
        return interpolated_cosines(found, texts, TEXT_WEIGHTS, weights)

    def _images(self, trained: Branch, pixels: Tensor) -> Tensor:
        tower, (branch, prefix) = self.backbone.image, self._as_form(trained)
        return F.normalize(tower.finish(tower.embed(pixels), branch=branch, prefix=prefix))

    def _texts(self, trained: Branch, tokens: Tokens) -> Tensor:
        return self.backbone.encode_tokens(tokens, *self._as_form(trained))

    def _as_form(self, trained: Branch) -> tuple[RowsByBlock, RowsByBlock]:
        """A tower's branch and prefix, of which one is empty."""
        return (trained.rows(), {}) if self.options.residual else ({}, trained.rows())
