"""The paper's Grad-CAM figure: after one task, on datasets that have not been learned."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean

import torch
from PIL import Image
from torch import Tensor

from diki.bench.datasets.tasks import TaskData
from diki.bench.methods.bank.diki import Diki
from diki.bench.methods.base import Candidates, Method
from diki.bench.methods.prompts.prompting import Prompting, prefix_of
from diki.bench.metrics import spread
from diki.bench.registry import Choice
from diki.bench.runner import Bench
from diki.bench.studies.base import Result, Study
from diki.data.labelled import LabelledSet
from diki.errors import UsageError
from diki.model.answers import answer
from diki.review.figures import Panel, contact_sheet, overlay
from diki.review.maps import attention_map, attention_of_answer

_MEASURED = 10  # images of each unseen task
_DRAWN = 6  # in all
_FROZEN, _PREFIX, _DIKI = "frozen", "prepended prompts", "DIKI"
Look = tuple[Tensor, int]  # a map, and the label that it is for


class AttentionStudy(Study):
    """Its two arms are prepended prompts and DIKI."""

    def measure(self, bench: Bench, seeds: Sequence[int]) -> tuple[Result, bytes]:
        arms, figure = _compare(bench, [arm.choice(bench) for arm in self.arms], seeds[0])
        return {"arms": arms}, figure


def _compare(bench: Bench, choices: Sequence[Choice], seed: int) -> tuple[list[Result], bytes]:
    """How well each method's maps correlate with the frozen model's, and the figure."""
    unseen = bench.tasks[1:]
    if not unseen:
        raise UsageError("This study needs a protocol of two tasks or more.")
    methods = [bench.method(choice, seed) for choice in choices]
    for method in methods:
        task = bench.training_task(0, method)
        method.learn(task)
        method.taught.append(task)

    correlations, right, sheets = defaultdict(list), defaultdict(list), []
    for data in unseen:
        sample = data.test.take(range(0, len(data.test), max(len(data.test) // _MEASURED, 1)))
        rows = []
        for row, (pixels, looks) in enumerate(_looks(data, sample, *methods)):
            picture, truth = Image.fromarray(pixels.numpy()), sample.targets[row]
            rows.append([Panel(picture, data.name, sample.classes[truth])])
            for name, (relevance, label) in looks.items():
                pair = torch.stack([relevance.flatten(), looks[_FROZEN][0].flatten()])
                correlations[name].append(float(pair.corrcoef()[0, 1].nan_to_num()))
                right[name].append(100.0 * (label == truth))
                rows[-1].append(
                    Panel(overlay(picture, relevance.numpy()), name, sample.classes[label])
                )
        drawn = max(_DRAWN // len(unseen), 1)
        sheets += rows[:: max(len(rows) // drawn, 1)][:drawn]
    arms = [
        {"label": name, "series": "", "outside_data": None}
        | {"map_correlation": spread([fmean(values)]), "transfer": spread([fmean(right[name])])}
        for name, values in correlations.items()
    ]
    return arms, contact_sheet(sheets)


def _looks(
    data: TaskData, sample: LabelledSet, prefix: Method, diki: Method
) -> Iterator[tuple[Tensor, dict[str, Look]]]:
    assert isinstance(prefix, Prompting) and isinstance(diki, Diki)
    backbone, images = diki.backbone, diki.setup.images(sample)
    candidates, prompts = Candidates(sample.classes, data.template), prefix.saved(0)
    question = diki.question(candidates)
    with torch.no_grad():
        prompted = prefix.texts(prompts, backbone.tokenize(candidates.prompts))
        frozen_labels = diki.zero_shot(images, candidates).argmax(1).tolist()
        prefix_labels = prefix.scores(images, candidates).argmax(1).tolist()
    rows = prefix_of(prompts, "image")
    for row, found in enumerate(answer(question, lambda _: images)):
        pixels, frozen, label = images.pixels([row])[0], frozen_labels[row], prefix_labels[row]
        looks = {
            _FROZEN: (attention_map(backbone.image, pixels, question.texts[frozen]), frozen),
            _PREFIX: (attention_map(backbone.image, pixels, prompted[label], prefix=rows), label),
            _DIKI: (
                attention_of_answer(question, found, pixels),
                int(found.probabilities.argmax()),
            ),
        }
        yield pixels, looks
