"""What LwF, LwF-VR, iCaRL and ZSCL share: a teacher, on reference images and reference texts."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from diki.backbone.model import Tokens
from diki.bench.images import Images
from diki.bench.methods.finetune.plain import FineTuning, Penalty
from diki.bench.methods.finetune.tunable import Tunable, distillation


def distil(
    student: FineTuning,
    teacher_weights: Mapping[str, Tensor],
    pixels_at: Callable[[int], Tensor],
    texts: Tokens,
) -> Penalty:
    """Both models' images meet the teacher's texts, so only the student's image tower learns.

    With no `teacher_weights`, the teacher is the original model.
    """
    teacher = Tunable(student.backbone, teacher_weights).requires_grad_(False)
    with torch.no_grad():
        references = student.backbone.scale * teacher.texts(texts)

    def penalty(step: int) -> Tensor:
        pixels = pixels_at(step)
        with torch.no_grad():
            taught = teacher.images(pixels) @ references.T
        return distillation(taught, student.model.images(pixels) @ references.T)

    return penalty


def random_batches(method: FineTuning, images: Images) -> Callable[[int], Tensor]:
    """The pixels for each step, drawn independently of the training batches."""
    generator = method.generator()
    generator.manual_seed(generator.initial_seed() + 500)
    steps = method.draw_steps(len(images), generator)
    return lambda step: images.pixels(steps[step].tolist())
