from torch import Tensor

from diki.bench.images import Images
from diki.bench.methods.base import Candidates, TrainingTask
from diki.bench.methods.finetune.plain import FineTuning
from diki.bench.methods.finetune.tunable import Tunable
from diki.errors import UsageError


class UpperBound(FineTuning):
    """A separate fine-tuned model for each task; the frozen model for labels not yet taught.

    Each model answers once, right after it is trained, and only its answers are kept.
    """

    def learn(self, task: TrainingTask) -> None:
        self.model = Tunable(self.backbone, {})
        self.tune(task, [])

    def scores(self, images: Images, candidates: Candidates) -> Tensor:
        if images.key in self.state:
            return self.state[images.key]
        newest = self.taught[-1].classes
        if candidates.labels == newest:
            return self.state.setdefault(images.key, super().scores(images, candidates))
        if set(candidates.labels) > set(newest):
            raise UsageError('upper-bound has a model a task, so it needs candidates = "own".')
        return self.zero_shot(images, candidates)

    def trainable_parameters(self) -> int:
        return len(self.taught) * super().trainable_parameters()
