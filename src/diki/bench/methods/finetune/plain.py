"""Full fine-tuning with the recipe of ZSCL (Zheng et al., ICCV 2023), which its rivals share."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from diki.bench.images import Images
from diki.bench.methods.augmentation import crop_and_flip
from diki.bench.methods.base import Candidates, Method, TrainingTask
from diki.bench.methods.finetune.tunable import Tunable
from diki.model.paper import image_text_losses
from diki.model.training import cosine, shuffled_steps, train

Penalty = Callable[[int], Tensor]  # a step's number, to a term that is added to its mean loss


class FineTuning(Method):
    """Both towers train on each task in turn, with nothing against forgetting."""

    @dataclass(frozen=True)
    class Options:
        iterations: int = 1000
        images_per_step: int = 64
        learning_rate: float = 1e-5
        task_rates: dict[str, float] = field(default_factory=dict)  # by task name, in its place
        warm_up: int = 100
        smoothing: float = 0.2
        average_every: int = 100  # for the methods that average weights

    family = "finetuning"

    @cached_property
    def model(self) -> Tunable:
        return Tunable(self.backbone, self.saved("model"))

    def learn(self, task: TrainingTask) -> None:
        self.tune(task, self.penalties(task))
        self.save("model", self.model.state_dict())

    def penalties(self, task: TrainingTask) -> list[Penalty]:
        """What the method adds to the cross-entropy on this task."""
        return []

    def tune(
        self,
        task: TrainingTask,
        penalties: list[Penalty],
        after_step: Callable[[int], None] | None = None,
    ) -> None:
        options, hardware, model = self.options, self.backbone.hardware, self.model
        tokens, targets = self.backbone.tokenize(task.prompts), task.targets
        generator = self.generator()
        steps = self.draw_steps(len(targets), generator)
        crop_seed = int(torch.randint(2**31, (), generator=generator))

        def batch(step: int, rows: Tensor) -> tuple[Tensor, Tensor]:
            seeds = [(crop_seed + step) * 2**32 + row for row in rows.tolist()]
            pixels = task.images.pixels(rows.tolist())
            pixels = crop_and_flip(pixels, seeds, least_area=0.9, flip=False)
            return model.images(pixels), targets[rows]

        def losses(step: int, share: Tensor) -> Iterator[Tensor]:
            batches = (batch(step, rows) for rows in share.split(hardware.batch_size))
            scale = self.backbone.scale
            yield from image_text_losses(model.texts(tokens), batches, scale, options.smoothing)
            for penalty in penalties:
                yield len(share) * penalty(step)

        rate = options.task_rates.get(task.name, options.learning_rate)
        train(
            torch.optim.AdamW(model.parameters(), rate, weight_decay=0, fused=True),
            losses,
            steps,
            hardware,
            schedule=cosine(len(steps), warm_up=options.warm_up),
            after_step=after_step,
            progress=self.setup.progress,
        )
        model.zero_grad()

    def draw_steps(self, images: int, generator: torch.Generator) -> list[Tensor]:
        """Rows for steps 0 to `iterations`, both included, as the original loop has it."""
        size, count = self.options.images_per_step, self.options.iterations + 1
        epochs = count * size // images + 1
        return shuffled_steps(torch.arange(images), size, epochs, generator)[:count]

    def scores(self, images: Images, candidates: Candidates) -> Tensor:
        texts = self.model.texts(self.backbone.tokenize(candidates.prompts)).cpu()
        return images.encode(lambda pixels, _: self.model.images(pixels)) @ texts.T

    def trainable_parameters(self) -> int:
        return sum(tensor.numel() for tensor in self.model.parameters())
