"""Which images of a test set a task was taught: as they are, as a copy, or through their group."""

import os
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from diki.backbone.model import Backbone
from diki.data.batches import decode_all, digest
from diki.data.decoded_set import as_labels
from diki.data.groups import originals
from diki.data.labels import label_key
from diki.data.origins import Origins
from diki.data.sketches import Sketched, originals_of, sketch
from diki.fit.derive import derive
from diki.paper.task import PaperTask
from diki.store.reading import Whole


class Trace(NamedTuple):
    """What a test image can be known by."""

    digest: int
    sketches: Tensor  # in all its turns
    side: int  # the shorter one
    labels: frozenset[str]  # by `label_key`
    group: int  # the user's, or 0
    origins: Origins


class Taught:
    """The images that one stored task learned from."""

    def __init__(self, whole: Whole, backbone: Backbone):
        self._whole, self._backbone = whole, backbone
        self.task, self._examples = whole.task, whole.examples

    def find(self, traces: Sequence[Trace]) -> dict[int, int | None]:
        """By position, the digest of the picture that each is, or None for another of its group.

        A near copy under another label is a new image, such as a frame with a small flaw in it.
        """
        learned = set(self.task.digests.tolist())
        found: dict[int, int | None] = {
            at: trace.digest for at, trace in enumerate(traces) if trace.digest in learned
        }
        if len(found) == len(traces):
            return found
        sketches = torch.stack([trace.sketches for trace in traces])
        sides = torch.tensor([trace.side for trace in traces])
        rows = originals_of(sketches, sides, self._sketched.sketches, self._sketched.sides).tolist()
        for at, (trace, row) in enumerate(zip(traces, rows, strict=True)):
            if row >= 0 and self._has_labels(row, trace.labels):
                found.setdefault(at, int(self._examples.digests[row]) if self._examples else None)
            elif not self._ties.isdisjoint(_ties(trace.group, trace.origins, trace.labels)):
                found.setdefault(at, None)
        return found

    @cached_property
    def left_out(self) -> dict[int, tuple[Tensor, bool]]:
        """By digest, the probabilities and the gate's word from a fit without that picture."""
        if not self._examples or self._whole.obstacle:
            return {}
        if not (answers := derive(self._examples, self._backbone).left_out):
            return {}
        pairs = zip(answers.probabilities, answers.familiar.tolist(), strict=True)
        return dict(zip(answers.digests.tolist(), pairs, strict=True))

    @cached_property
    def _labels(self) -> list[frozenset[str]]:
        keys = [label_key(name) for name in self.task.classes.names]
        return [frozenset(keys[at] for at in its) for its in as_labels(self._sketched.targets)]

    def _has_labels(self, row: int, labels: frozenset[str]) -> bool:
        """As far as the task knows them, and knows them of that example."""
        known = self.task.classes.positions
        unsaid = self._examples.unsaid[row].nonzero()[:, 0].tolist() if self._examples else []
        return self._labels[row] == {
            key for key in labels if key in known and known[key] not in unsaid
        }

    @cached_property
    def _ties(self) -> set[object]:
        if not (examples := self._examples):
            return set()
        rows = zip(examples.given_groups.tolist(), examples.origins, self._labels, strict=True)
        return {tie for row in rows for tie in _ties(*row)}

    @cached_property
    def _sketched(self) -> Sketched:
        """An example that has none gets one if its file is in its place."""
        if not (examples := self._examples):
            assert isinstance(self.task, PaperTask)
            return self.task.sketched
        sketches, sides = examples.sketches.clone(), examples.sizes.amin(1)
        lacking = (~sketches.any(1)).nonzero()[:, 0].tolist()
        paths = {row: it.path for row in lacking for it in examples.origins[row][:1]}
        paths = {row: path for row, path in paths.items() if os.path.isfile(path)}  # noqa: PTH113
        images = decode_all(paths.values(), examples.preprocessing, ahead=32)
        for row, image in zip(paths, images, strict=True):
            if image.pixels is not None and digest(image.pixels) == examples.digests[row]:
                sketches[row], sides[row] = sketch(image.pixels), min(image.size)
        return Sketched(sketches, sides, examples.targets)


def _ties(group: int, origins: Origins, labels: frozenset[str]) -> list[object]:
    return [group] if group else [(name, labels) for name in originals(origins)]
