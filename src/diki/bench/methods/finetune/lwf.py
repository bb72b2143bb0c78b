"""Learning without Forgetting (Li and Hoiem), as ZSCL adapts it to CLIP."""

from diki.backbone.model import Tokens
from diki.bench.methods.base import TrainingTask
from diki.bench.methods.finetune.distilling import distil, random_batches
from diki.bench.methods.finetune.plain import FineTuning, Penalty


class Lwf(FineTuning):
    """Distils the model of the last task, on the current task's images and prompts."""

    def penalties(self, task: TrainingTask) -> list[Penalty]:
        batches = random_batches(self, task.images)
        return [distil(self, self.saved("model"), batches, self.reference_texts(task))]

    def reference_texts(self, task: TrainingTask) -> Tokens:
        return self.backbone.tokenize(task.prompts)
