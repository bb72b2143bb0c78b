"""Training the branch of `diki-plus`: adapters for each of three folds, on the other two.

So every example has one set of adapters that never saw it, nor any image of its group.

The loss is the cross-entropy of s·cos(f − f̄, w_c), for the pooled features f and a trained vector
w_c for each class, which starts from the class's mean. f̄ is the mean of a small batch, so no step
is spent on what moves all images alike. The vectors are then dropped, since a ridge does better.
"""

import itertools
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from diki.backbone.adapters import Adapter, Adapters, by_block, pooled, resized
from diki.backbone.model import Backbone
from diki.backbone.tower import ImageTower
from diki.model.augment import CHANGES, Warp, draw, safe_changes, warped
from diki.model.examples import Examples, round_robin
from diki.model.pictures import Pictures
from diki.model.training import Effort, cosine, train
from diki.model.tuned import Tuning

FOLDS = 3
_LAYERS = ("qkv", "out", "down")
_RANK = 8
_GRID = 7  # patches a side
_RATE = 6e-3
_SLOWER_A = 6
_SCALE = 10.0
_SMOOTHING = 0.1
_BATCH = 8  # images that share a mean
_SAMPLES = 120  # for each fold, times the root of the number of examples
_MOST_EPOCHS = 30
_MOST_STEPS = 1000  # from here on, a step grows instead
_PROBES = 192  # examples on which changes are tried, …
_PROBES_A_CLASS = 8  # … or this many of each class


def tune(pictures: Pictures, examples: Examples, effort: Effort) -> Tuning:
    """Train adapters on examples that come shuffled, and in several groups."""
    small = pictures.backbone.small_model()
    tower, generator = small.image, torch.Generator().manual_seed(examples.seed)
    grid = round(effort.size / tower.patch) if effort.size else min(_GRID, tower.grid)
    size, labels, folds = max(grid, 2) * tower.patch, _labels(examples), deal_folds(examples)

    probes = round_robin(examples.strata)[: max(_PROBES, _PROBES_A_CLASS * labels.shape[1])]
    frozen, changes = _probe(
        pictures, tower, size, examples.digests[probes], labels[probes], folds[probes], generator
    )
    starts = [(folds[probes] != fold).nonzero()[:, 0] for fold in range(FOLDS)]
    means = torch.stack([_class_means(frozen[at], labels[probes[at]]) for at in starts])
    learner = Learner(small, size, means, generator)
    rows = _schedule(examples.strata, folds, effort, generator)
    learner.train(pictures, examples, labels, rows, changes, effort.learning_rate or _RATE)

    seen = torch.zeros(len(examples), FOLDS, dtype=torch.bool)
    for fold, at in enumerate(starts):
        seen[rows[:, fold].flatten(), fold] = seen[probes[at], fold] = True
    adapters = Adapters(pictures.backbone.record_of(small), size, learner.snapshot())
    used = seen.any(1)
    return Tuning(adapters, examples.digests[used], seen[used], effort, changes)


def deal_folds(examples: Examples) -> Tensor:
    """Give each example a fold. A group goes whole to the fold that has least of its class."""
    groups, strata = examples.groups.tolist(), examples.strata.tolist()
    sizes, dealt = Counter(groups), dict[int, int]()
    of_class, in_all = Counter[tuple[int, int]](), Counter[int]()
    for group, stratum in sorted(zip(groups, strata, strict=True), key=lambda it: -sizes[it[0]]):
        if group not in dealt:
            loads = [(of_class[fold, stratum], in_all[fold]) for fold in range(FOLDS)]
            dealt[group] = loads.index(min(loads))
        of_class[dealt[group], stratum] += 1
        in_all[dealt[group]] += 1
    return torch.tensor([dealt[group] for group in groups])


class Learner:
    """The trained numbers of all folds. They learn side by side, and share nothing."""

    def __init__(self, small: Backbone, size: int, means: Tensor, generator: torch.Generator):
        self._tower, self._hardware, self._size = small.image, small.hardware, size
        self._seed = int(torch.randint(2**62, (), generator=generator))
        device, self._layers, self._lengths = small.hardware.device, [], []
        for name in _LAYERS:
            layers = [getattr(block, name) for block in self._tower.blocks]
            inputs, outputs = layers[0].in_features, layers[0].out_features
            a = torch.randn(FOLDS, len(layers), _RANK, inputs, generator=generator) / inputs**0.5
            b = torch.zeros(FOLDS, len(layers), _RANK, outputs)
            self._layers.append(Adapter(name, *(it.to(device).requires_grad_() for it in (a, b))))
            # An output's weights may be fifty times another's, and one rate must suit them all.
            self._lengths.append(torch.stack([layer.row_lengths() for layer in layers])[:, None])
        self._classes = means.to(device).requires_grad_()

    def train(
        self,
        pictures: Pictures,
        examples: Examples,
        labels: Tensor,
        rows: Tensor,
        changes: tuple[str, ...],
        rate: float,
    ) -> None:
        """`rows` is (steps, folds, batches, images). Processes share out a step's batches."""
        steps, _, batches, images = rows.shape
        places = torch.arange(FOLDS * batches * images).view(-1, images)

        def losses(step: int, share: Tensor) -> Iterator[Tensor]:
            warp = draw(changes, places.numel(), torch.Generator().manual_seed(self._seed + step))
            fitting = self._hardware.batch_size * len(self._tower.positions) * self._tower.patch**2
            for some in share.split(max(fitting // (images * self._size**2), 1)):
                at = places[some].flatten()
                own = rows[step].flatten()[at]
                pixels = pictures.pixels(examples.digests[own]).to(self._hardware.device)
                logits = self._logits(warped(pixels, warp, at), some // batches)
                yield _cross_entropy(logits, labels[own], examples.unchecked[own]) / images

        optimizer = torch.optim.Adam([self._classes, *(each.b for each in self._layers)], rate)
        slower = [each.a for each in self._layers]
        optimizer.add_param_group({"params": slower, "lr": rate / _SLOWER_A})
        optimizer.register_step_pre_hook(lambda *_: self._normalise_gradients())
        train(
            optimizer,
            losses,
            [torch.arange(FOLDS * batches)] * steps,
            self._hardware,
            schedule=cosine(steps, warm_up=steps // 10),
            progress=pictures.progress,
        )

    def snapshot(self) -> tuple[Adapter, ...]:
        return tuple(
            Adapter(each.layer, each.a.detach().cpu().half(), each.b.detach().cpu().half())
            for each in self._scaled(slice(None))
        )

    def _scaled(self, folds: Tensor | slice) -> tuple[Adapter, ...]:
        pairs = zip(self._layers, self._lengths, strict=True)
        return tuple(replace(it, a=it.a[folds], b=it.b[folds] * lengths) for it, lengths in pairs)

    def _logits(self, pixels: Tensor, folds: Tensor) -> Tensor:
        """`pixels` is some batches one after another, and `folds` has the fold of each."""
        x = self._tower.embed(resized(pixels, self._size))
        x = self._tower.run(x, low_ranks=by_block(self._scaled(folds), x))
        features = pooled(self._tower, x).unflatten(0, (len(folds), -1))
        centred = F.normalize(features - features.mean(1, keepdim=True), dim=2)
        return _SCALE * (centred @ F.normalize(self._classes[folds], dim=2).mT).flatten(0, 1)

    def _normalise_gradients(self) -> None:
        """Bring each fold's gradient to unit length, so that no odd batch outweighs the others."""
        tensors = [self._classes, *(it for each in self._layers for it in (each.a, each.b))]
        gradients = [it.grad.view(FOLDS, -1) for it in tensors if it.grad is not None]
        lengths = torch.stack([each.norm(dim=1) for each in gradients]).norm(dim=0)
        for each in gradients:
            each /= lengths.clamp(min=1e-12)[:, None]


def _labels(examples: Examples) -> Tensor:
    """Give a bool for each example and class. Having no tag counts as one more tag."""
    targets = examples.targets
    if targets.ndim == 1:
        return targets[:, None] == torch.arange(len(examples.classes))
    return torch.cat([targets, ~targets.any(1, keepdim=True)], dim=1)


def _cross_entropy(logits: Tensor, labels: Tensor, unchecked: Tensor) -> Tensor:
    """Sum the losses. An image's tags share its probability, and unchecked ones take no part."""
    unchecked = F.pad(unchecked, (0, labels.shape[1] - unchecked.shape[1]))
    wanted, known = labels.to(logits), (~unchecked).to(logits)
    wanted = F.normalize(wanted, p=1).lerp(F.normalize(known, p=1), _SMOOTHING)
    return F.cross_entropy(logits - 100 * (1 - known), wanted, reduction="sum")


def _class_means(features: Tensor, labels: Tensor) -> Tensor:
    """Give each class's unit direction. One with no example here starts from a fixed one."""
    sums = labels.float().T @ F.normalize(features - features.mean(0))
    return F.normalize(sums + 1e-6)


def _probe(
    pictures: Pictures,
    tower: ImageTower,
    size: int,
    digests: Tensor,
    labels: Tensor,
    folds: Tensor,
    generator: torch.Generator,
) -> tuple[Tensor, tuple[str, ...]]:
    """Give the `pooled` features of those pictures before training, and the safe changes.

    The model was taught to overlook a mirror, so the test also reads the picture's four quarters.
    """
    stage, turns, turn = "Trying changes", 1 + len(CHANGES), itertools.count()

    def encode(warp: Warp) -> Tensor:
        def work(pixels: Tensor, rows: list[int]) -> Tensor:
            changed = warped(pixels.to(tower.positions.device), warp, rows)
            x = tower.run(tower.embed(resized(changed, size)))
            planes = tower.normalised(tower.patches_of(x)).mT.unflatten(
                2, (size // tower.patch, -1)
            )
            quarters = F.normalize(F.adaptive_avg_pool2d(planes.cpu(), 2).flatten(1))
            return torch.cat([pooled(tower, x).cpu(), 2 * quarters], dim=1)

        return pictures.each(digests.tolist(), work, stage, next(turn), turns)

    plain = encode(draw((), len(digests), generator))
    changes = safe_changes(plain, encode, labels, folds, generator)
    total = turns * len(digests)
    pictures.progress(stage, total, total)  # with no lead over chance, no change is tried
    return plain[:, : tower.features + tower.shape.width], changes


def _schedule(strata: Tensor, folds: Tensor, effort: Effort, generator: torch.Generator) -> Tensor:
    """Draw the rows to train on: (steps, folds, batches, images)."""
    epoch = len(strata) * (FOLDS - 1) / FOLDS
    samples = min(_SAMPLES * len(strata) ** 0.5, _MOST_EPOCHS * epoch)
    samples = effort.epochs * epoch if effort.epochs else samples
    step = effort.images_per_step or _BATCH * math.ceil(samples / _BATCH / _MOST_STEPS)
    batches = max(step // _BATCH, 1)
    shape = math.ceil(samples / step), batches, max(step // batches, 2)
    drawn = []
    for fold in range(FOLDS):
        rows = (folds != fold).nonzero()[:, 0]
        drawn.append(rows[_evenly(strata[rows], math.prod(shape), generator)].view(shape))
    return torch.stack(drawn, dim=1)


def _evenly(strata: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """Draw rows with each class spread evenly over time, in proportion to the root of its size."""
    sizes = strata.bincount()
    quotas = (count * F.normalize(sizes.sqrt(), p=1, dim=0)).ceil().long().tolist()
    drawn, times = [], []
    for rows, quota in zip(strata.argsort(stable=True).split(sizes.tolist()), quotas, strict=True):
        if quota:
            rounds = torch.rand(math.ceil(quota / len(rows)), len(rows), generator=generator)
            drawn.append(rows[rounds.argsort(1).flatten()[:quota]])
            times.append((torch.arange(quota) + torch.rand(quota, generator=generator)) / quota)
    return torch.cat(drawn)[torch.cat(times).argsort()[:count]]
