"""Answers for any number of images, in order and in constant memory."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from diki.data.batches import Decoded, batched, decode_all
from diki.data.images import ImageSource
from diki.learning.answer import Answer, answer
from diki.learning.encoding import PixelView
from diki.learning.question import Question


@dataclass(frozen=True)
class Answered:
    image: Decoded
    answer: Answer | None = None  # None for an unreadable image
    embedding: Tensor | None = None  # the frozen model's


def answer_stream(question: Question, sources: Iterable[ImageSource]) -> Iterator[Answered]:
    backbone = question.backbone
    size = backbone.hardware.batch_size
    for batch in batched(decode_all(sources, backbone.preprocessing, ahead=size), size):
        found: Iterator[tuple[Answer, Tensor]] = iter(())
        if readable := [image.pixels for image in batch if image.pixels is not None]:
            with backbone.hardware.explaining_memory():
                pixels = torch.from_numpy(np.stack(readable))
                view = PixelView(backbone.image, pixels)
                found = zip(answer(question, view), view.frozen.embedding, strict=True)
        for image in batch:
            yield Answered(image) if image.pixels is None else Answered(image, *next(found))
