"""A change to a task's examples. `derive` makes the new task of them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import compress
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from diki.backbone.model import Backbone
from diki.data.decoded_set import DecodedSet, as_labels, as_targets
from diki.data.descriptions import Descriptions, describe
from diki.data.labelled import LabelledSet
from diki.data.labels import distinct_labels, label_key, prompt
from diki.data.origins import Origins
from diki.encode.features import Features
from diki.errors import DikiError, listed
from diki.fit.outcome import LEAST_TO_HOLD_OUT
from diki.fit.relabelling import MergedClass, Relabelling
from diki.results import Changes
from diki.task.classes import Classes
from diki.task.examples import Examples, Tuning, check_count

FeaturesOf = Callable[[Sequence[int], Examples], Features]  # by digest, like those examples'


class Row(NamedTuple):
    digest: int
    labels: frozenset[str]  # the `label_key` of its class, or of each tag
    origins: Origins
    group: int  # the user's
    size: list[int]
    sketch: np.ndarray
    said: frozenset[str] | None = None  # the tags that it was checked for; None for all


class Edit:
    """It adds rows first. Then it forgets, drops and renames, among new rows and old alike.

    The prompts that it has encoded are kept, so applying it again costs next to nothing.
    """

    def __init__(
        self,
        backbone: Backbone,
        features_of: FeaturesOf,
        relabelling: Relabelling | None = None,
        descriptions: Descriptions | None = None,
        absent_before: Iterable[str] = (),
    ):
        """`absent_before` names tags that the earlier examples are known to lack."""
        self._absent_before = [*absent_before]
        self._backbone = backbone
        self._features_of = features_of
        self._relabelling = relabelling or Relabelling({}, None)
        self._descriptions = descriptions
        self._texts: dict[str, Tensor] = {}
        self._described: dict[tuple[str, ...], Mapping[str, str]] = {}

    def applied(
        self, before: Examples, labels: Sequence[str], new_rows: list[Row], forgotten: set[int]
    ) -> tuple[Examples, Changes]:
        """`labels` spells those of the new rows."""
        spellings = distinct_labels([*before.classes.names, *labels])
        multi_label = before.classes.multi_label
        old_rows = rows_of_examples(before)
        rows = [row for row in _joined(old_rows, new_rows) if self.keeps(row, before, forgotten)]
        present = {key for row in rows for key in row.labels if not self._relabelling.drops(key)}
        merges = self._relabelling.merged(
            [name for name in spellings if label_key(name) in present]
        )
        if not merges:
            raise DikiError(
                "This would leave the task with no class, so nothing was changed. To delete the "
                "whole task, use `diki remove`."
            )

        check_count(len(rows))
        forebears = [_forebear(merged, before.classes) for merged in merges]
        classes = self._classes(merges, forebears, before.classes)
        targets = {source: at for at, merged in enumerate(merges) for source in merged.sources}
        positions = [[targets[key] for key in row.labels & present] for row in rows]
        digests = torch.tensor([row.digest for row in rows])
        wanted = as_targets(positions, len(merges), multi_label=multi_label)
        unsaid = self._unsaid(rows, merges, before.classes, wanted)
        after = replace(
            before,
            features=features_by_digest(digests.tolist(), before, self._features_of),
            targets=wanted,
            unsaid=unsaid,
            digests=digests,
            sketches=torch.from_numpy(np.stack([row.sketch for row in rows])),
            groups=torch.arange(len(rows)),
            given_groups=torch.tensor([row.group for row in rows]),
            sizes=torch.tensor([row.size for row in rows]),
            origins=tuple(row.origins for row in rows),
            classes=classes,
            tuning=before.tuning and carried(before.tuning, forebears, classes, self._backbone),
            unkept=before.unkept[~torch.isin(before.unkept, torch.tensor([*forgotten]))],
        )
        return after, self._changes(old_rows, new_rows, forgotten, before, merges)

    def keeps(self, row: Row, before: Examples, forgotten: set[int]) -> bool:
        """An image goes with its class, but outlives a tag."""
        dropped = not before.classes.multi_label and any(map(self._relabelling.drops, row.labels))
        return row.digest not in forgotten and not dropped

    def _unsaid(
        self, rows: list[Row], merges: list[MergedClass], old: Classes, targets: Tensor
    ) -> Tensor:
        """No one has said whether an earlier image has a new tag, so it teaches nothing of it."""
        known = (
            {source for merged in merges for source in merged.sources} if old.multi_label else ()
        )
        if unknown := [name for name in self._absent_before if label_key(name) not in known]:
            raise DikiError(
                f"The task has no tag {listed(unknown)} for --absent-before. Check its name."
            )
        if not old.multi_label:
            return torch.zeros(len(rows), 0, dtype=torch.bool)
        absent = set(map(label_key, self._absent_before))
        by_said = {
            said: [said is not None and (said | absent).isdisjoint(it.sources) for it in merges]
            for said in {row.said for row in rows}
        }
        unsaid = torch.tensor([by_said[row.said] for row in rows]) & ~targets
        is_one_sided = unsaid.any(0) & ((~unsaid & ~targets).sum(0) < LEAST_TO_HOLD_OUT)
        if one_sided := [it.name for it in compress(merges, is_one_sided.tolist())]:
            raise DikiError(
                f"Too few images would be known to lack the tags {listed(one_sided)}, so nothing "
                f"was changed. Also give {LEAST_TO_HOLD_OUT} images without them; earlier ones "
                "will do. If no earlier image shows a tag, say so with --absent-before TAG."
            )
        return unsaid

    def _classes(
        self, merges: list[MergedClass], forebears: list[int | None], old: Classes
    ) -> Classes:
        """A class keeps a description of its own through a rename. Others follow their name."""
        kept = {
            label_key(merged.name): old.descriptions[at]
            for merged, at in zip(merges, forebears, strict=True)
            if at is not None and old.descriptions[at] != old.names[at]
        }
        names = tuple(merged.name for merged in merges)
        if self._descriptions:
            if names not in self._described:
                listing = LabelledSet("the task", [], [], names)
                self._described[names] = describe(listing, self._descriptions).descriptions
            kept |= self._described[names]
        descriptions = tuple(kept.get(label_key(name), name) for name in names)
        prompts = [prompt(old.template, description) for description in descriptions]
        self._texts.update(zip(old.prompts, old.texts, strict=True))
        if new := [each for each in prompts if each not in self._texts]:
            self._texts.update(zip(new, self._backbone.class_texts(new), strict=True))
        texts = torch.stack([self._texts[each] for each in prompts])
        return Classes(names, descriptions, old.template, texts, old.multi_label)

    def _changes(
        self,
        old_rows: list[Row],
        new_rows: list[Row],
        forgotten: set[int],
        before: Examples,
        merges: list[MergedClass],
    ) -> Changes:
        old = before.classes
        had = {row.digest for row in old_rows}
        labelled = {(row.digest, row.labels) for row in old_rows}
        taken = [row for row in new_rows if self.keeps(row, before, forgotten)]
        arrived = {row.digest for row in taken}
        became = {source: merged.name for merged in merges for source in merged.sources}
        return Changes(
            added=sum(row.digest not in had for row in taken),
            relabelled=sum(r.digest in had and (r.digest, r.labels) not in labelled for r in taken),
            removed=sum(
                r.digest not in arrived and not self.keeps(r, before, forgotten) for r in old_rows
            ),
            new_classes=[f.name for f in merges if old.positions.keys().isdisjoint(f.sources)],
            removed_classes=[name for name in old.names if label_key(name) not in became],
            renamed={
                name: became[label_key(name)]
                for name in old.names
                if became.get(label_key(name), name) != name
            },
        )


def features_by_digest(digests: list[int], known: Examples, features_of: FeaturesOf) -> Features:
    """An image among the known examples needs no pass."""
    had = known.digests.tolist()
    missing = sorted(set(digests) - set(had))
    new = features_of(missing, known) if missing else known.features[:0]
    positions = {each: row for row, each in enumerate(had + missing)}
    rows = torch.tensor([positions[each] for each in digests])
    parts = known.features.parts.items()  # one at a time, which spares a copy of them all
    return Features({part: torch.cat([old, new.parts[part]])[rows] for part, old in parts})


def carried(
    tuning: Tuning, forebears: Sequence[int | None], classes: Classes, backbone: Backbone
) -> Tuning:
    """For other classes. One with no forebear among the tuned ones gets its frozen text."""
    texts = [
        backbone.scale * text if at is None else tuning.texts[at]
        for at, text in zip(forebears, classes.texts, strict=True)
    ]
    return replace(tuning, texts=torch.stack(texts))


def rows_of_examples(examples: Examples) -> list[Row]:
    classes = examples.classes
    rows = _rows(examples, classes.names, examples.given_groups, range(len(examples)))
    if not classes.multi_label:
        return rows
    masks, kinds = (~examples.unsaid).unique(dim=0, return_inverse=True)
    said = [frozenset(compress(map(label_key, classes.names), mask)) for mask in masks.tolist()]
    return [row._replace(said=said[kind]) for row, kind in zip(rows, kinds.tolist(), strict=True)]


def rows_of_set(decoded: DecodedSet) -> list[Row]:
    return _rows(decoded, decoded.data.classes, decoded.groups, decoded.train.tolist())


def origins_by_digest(rows: list[Row]) -> dict[int, Origins]:
    """All the origins of each picture."""
    origins: dict[int, Origins] = {}
    for row in rows:
        origins[row.digest] = tuple(dict.fromkeys((*origins.get(row.digest, ()), *row.origins)))
    return origins


def _rows(
    data: Examples | DecodedSet, classes: Sequence[str], groups: Tensor, rows: Iterable[int]
) -> list[Row]:
    keys = [label_key(name) for name in classes]
    digests, labels, given = data.digests.tolist(), as_labels(data.targets), groups.tolist()
    sizes, sketches = data.sizes.tolist(), data.sketches.numpy()
    return [
        Row(
            digests[r],
            frozenset(keys[at] for at in labels[r]),
            data.origins[r],
            given[r],
            sizes[r],
            sketches[r],
        )
        for r in rows
    ]


def _joined(old: list[Row], new: list[Row]) -> list[Row]:
    """A picture that comes again takes its new label, and keeps its old origins and group."""
    earlier, arrived = origins_by_digest(old), origins_by_digest(new)
    groups = {row.digest: row.group for row in old}
    rows = [row for row in old if row.digest not in arrived]
    for row in new:
        lapsed = [each for each in earlier.get(row.digest, ()) if each not in arrived[row.digest]]
        group = row.group or groups.get(row.digest, 0)
        rows.append(row._replace(origins=(*row.origins, *lapsed), group=group))
    return rows


def _forebear(merged: MergedClass, old: Classes) -> int | None:
    """The old class that this one carries on: the one merged into, or the only one renamed."""
    sources = [source for source in merged.sources if source in old.positions]
    if label_key(merged.name) in sources:
        return old.positions[label_key(merged.name)]
    return old.positions[sources[0]] if len(sources) == 1 else None
