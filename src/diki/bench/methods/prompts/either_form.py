"""The same keys and values, prepended or as residual attention, with nothing else changed."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from statistics import fmean
from typing import Literal

import torch
import torch.nn.functional as F
from safetensors.torch import load, save
from torch import Tensor

from diki.backbone.branch import Branch
from diki.backbone.tokenizer import Tokens
from diki.backbone.tower import RowsByBlock
from diki.bench.images import Images
from diki.bench.methods.base import Candidates, Method, Setup, TrainingTask
from diki.encode.passes import Adaptation
from diki.fit.gaussian_gate import fit_gaussian_gate
from diki.fit.training import cosine, shuffled_steps, train
from diki.fit.two_towers import image_text_losses
from diki.paper.gaussian import Gaussian
from diki.paper.task import TEXT_WEIGHTS, branched_texts, interpolated_cosines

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
        steps: int = 56
        images_per_step: int = 8
        learning_rate: float = 0.03

    def __init__(self, setup: Setup, options: Options):
        super().__init__(setup, options)
        self._gates: list[Gaussian] = []

    def learn(self, task: TrainingTask) -> None:
        training = asdict(self.options) | {"gate": None}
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
            # A prefix shares the frozen softmax, so it has no weight: it is there or it is not.
            least = gate.shut if self.options.residual else gate.open
            if rows := ((chosen == stage) & (weights >= least)).nonzero()[:, 0].tolist():
                scores[rows] = self._cosines(stage, images, rows, weights[rows], candidates.prompts)
        return scores

    def measurements(self) -> dict[str, float]:
        """The mean loss over the last quarter of the steps, which shows whether they sufficed."""
        losses = [self.state[f"{stage}.losses"] for stage in range(len(self.taught))]
        return {"training_loss": fmean(float(each.tensor_split(4)[-1].mean()) for each in losses)}

    def trainable_parameters(self) -> int:
        return sum(tensor.numel() for name, tensor in self.state.items() if "losses" not in name)

    def _fit(self, task: TrainingTask) -> bytes:
        options, backbone, generator = self.options, self.backbone, self.generator()
        bound = 0.0 if options.zero_start else 1.0
        image = Branch.new(backbone.image, _DEPTH, generator, value_bound=bound)
        text = Branch.new(backbone.text, _DEPTH, generator, value_bound=bound)
        tokens, targets = backbone.tokenize(task.prompts), task.targets
        epochs = options.steps * options.images_per_step // len(targets) + 1
        order = torch.arange(len(targets))
        steps = shuffled_steps(order, options.images_per_step, epochs, generator)[: options.steps]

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

    def _gate(self, task: TrainingTask) -> Gaussian:
        embeddings = task.images.frozen.embedding
        if self.options.gate == "coded":
            return Gaussian.fit(embeddings)
        return fit_gaussian_gate(embeddings, torch.arange(len(embeddings)))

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
        tower = self.backbone.text

        def encode(ids: Tensor, ends: Tensor) -> Tensor:
            branch, prefix = self._as_form(trained)
            x = tower.run(tower.embed(ids), branch=branch, prefix=prefix)
            return F.normalize(tower.pool(x, ends))

        return self.backbone.in_text_batches(encode, tokens)

    def _as_form(self, trained: Branch) -> tuple[RowsByBlock, RowsByBlock]:
        """A tower's branch and prefix, of which one is empty."""
        return (trained.rows(), {}) if self.options.residual else ({}, trained.rows())
