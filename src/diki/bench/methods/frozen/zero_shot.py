from torch import Tensor

from diki.bench.images import Images
from diki.bench.methods.base import Candidates, Method, TrainingTask


class ZeroShot(Method):
    """The frozen model, which learns nothing."""

    def learn(self, task: TrainingTask) -> None:
        pass

    def scores(self, images: Images, candidates: Candidates) -> Tensor:
        return self.zero_shot(images, candidates)
