"""Which images of a test set a task was taught: as they are, as a copy, or through their group."""

from collections.abc import Sequence
from functools import cached_property
from itertools import compress
from typing import NamedTuple

import torch
from torch import Tensor

from diki.backbone.model import Backbone
from diki.data.images import Decoded, decode_all, digest
from diki.data.labelled import LabelledSet
from diki.data.labels import label_key
from diki.data.origins import Origin, Origins, group_number, original_names
from diki.data.video import is_on_disk
from diki.model.sketches import originals_of, sketch, stacked_sketches, turned_sketches
from diki.model.task import LeftOutAnswer, fit_task
from diki.model.update import rounding_of
from diki.store.task_file import StoredTask


class Traits(NamedTuple):
    """What a test image can be known by."""

    digest: int
    sketches: Tensor  # in all its turns
    side: int  # the shorter one
    labels: frozenset[str]  # by `label_key`
    group: int  # the user's, or 0
    origins: Origins
    embedding: Tensor | None  # in fp16, if the image was encoded as this task reads it

    @classmethod
    def of(cls, image: Decoded, data: LabelledSet, row: int, embedding: Tensor | None) -> "Traits":
        assert image.pixels is not None
        return cls(
            digest(image.pixels),
            turned_sketches(torch.from_numpy(image.pixels)[None])[0],
            min(image.size),
            frozenset(label_key(data.classes[at]) for at in data.labels[row]),
            group_number(data.group(row)),
            (Origin(image.path),) if image.path else (),
            None if embedding is None else embedding.half(),
        )


class TrainingImages:
    """The images that one stored task learned from."""

    def __init__(self, stored: StoredTask, backbone: Backbone):
        self._stored, self._backbone = stored, backbone
        self.task, self._examples = stored.task, stored.examples

    def find(self, images: Sequence[Traits]) -> dict[int, int | None]:
        """By position, give the digest of the picture that each is, or None for one of its group.

        A near copy under another label is a new image, such as a frame with a small flaw in it.
        """
        if self._stored.is_copy:
            return self._among_anchors(images)
        learned, examples = set(self.task.digests.tolist()), self._examples
        found: dict[int, int | None] = {
            at: image.digest for at, image in enumerate(images) if image.digest in learned
        }
        if len(found) == len(images):
            return found
        keys = [label_key(name) for name in self.task.classes.names]
        labels = [frozenset(keys[at] for at in its) for its in examples.labels]
        facts = zip(examples.given_groups.tolist(), examples.origins, labels, strict=True)
        ties = {tie for its in facts for tie in _ties(*its)}
        sketches = torch.stack([image.sketches for image in images])
        sides = torch.tensor([image.side for image in images])
        rows = originals_of(sketches, sides, *self._sketches()).tolist()
        for at, (image, row) in enumerate(zip(images, rows, strict=True)):
            unchecked = compress(keys, examples.unchecked[row]) if row >= 0 else ()
            if row >= 0 and labels[row] == image.labels.intersection(keys).difference(unchecked):
                found.setdefault(at, int(examples.digests[row]))
            elif not ties.isdisjoint(_ties(image.group, image.origins, image.labels)):
                found.setdefault(at, None)
        return found

    @property
    def warnings(self) -> list[str]:
        warning = (
            f"{self._stored.name!r} is a copy for sharing, and knows only "
            f"{len(self.task.gate.targets):,} of its {self.task.images:,} training images again, "
            "and no altered copy of one. Any others would count. Evaluate in its bank to be sure."
        )
        return [warning] if self._stored.is_copy else []

    def _among_anchors(self, images: Sequence[Traits]) -> dict[int, int | None]:
        """A copy for sharing has no hashes, but its gate has the features of many examples."""
        seen = {at: it.embedding for at, it in enumerate(images) if it.embedding is not None}
        anchors = self.task.gate.anchors.embedding
        if not seen or len(anchors) < 2:
            return {}
        gaps = torch.cdist(torch.stack([*seen.values()]).double(), anchors.double())
        return dict.fromkeys(compress(seen, (gaps < rounding_of(anchors)).any(1)))

    @cached_property
    def left_out(self) -> dict[int, LeftOutAnswer]:
        """By digest, the answer from a fit without that picture."""
        if not self.task.ridge_member or self._stored.refit_refusal:
            return {}
        return fit_task(self._examples, self._backbone).left_out_answers()

    def _sketches(self) -> tuple[Tensor, Tensor]:
        """Give the examples' sketches and sides. A missing one is made if its file is there."""
        examples = self._examples
        sketches, sides = examples.sketches.clone(), examples.sizes.amin(1)
        lacking = (~sketches.any(1)).nonzero()[:, 0].tolist()
        paths = {row: it.path for row in lacking for it in examples.origins[row][:1]}
        paths = {row: path for row, path in paths.items() if is_on_disk(path)}
        images = decode_all(paths.values(), examples.preprocessing, ahead=32)
        for row, image in zip(paths, images, strict=True):
            if image.pixels is not None and digest(image.pixels) == examples.digests[row]:
                sketches[row], sides[row] = (
                    stacked_sketches([sketch(image.pixels)]),
                    min(image.size),
                )
        return sketches, sides


def _ties(group: int, origins: Origins, labels: frozenset[str]) -> list[object]:
    """List what ties an image to others: the user's group, or else its original's name."""
    return [group] if group else [(name, labels) for name in original_names(origins)]
