"""An update, as an edit of a task's examples. `derive` makes the new task of them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor

from diki.data.batches import decode
from diki.data.decoded_set import DecodedSet, as_labels, as_targets, decode_set, report_empty
from diki.data.descriptions import Descriptions, describe, report_prompts
from diki.data.images import ImageSource
from diki.data.labelled import LabelledSet
from diki.data.labels import distinct_labels, label_key, prompt
from diki.data.tags import doubts_of_classes
from diki.encode.encoder import Encoder
from diki.encode.features import Features
from diki.errors import DikiError, UsageError, listed
from diki.fit.arrivals import Arrivals
from diki.fit.forgetting import digests_to_forget, read_unwanted
from diki.fit.relabelling import Fate, Relabelling
from diki.progress import Progress, silent
from diki.results import Changes
from diki.task.classes import Classes
from diki.task.examples import Examples


class _Row(NamedTuple):
    digest: int
    labels: frozenset[str]  # the `label_key` of its class, or of each tag
    names: tuple[str, ...]
    group: int  # the user's
    size: list[int]


class Edited(NamedTuple):
    examples: Examples
    changes: Changes
    warnings: list[str]


class Update:
    """It adds images first. Then it forgets, drops and renames, among new images and old alike.

    What it has decoded and encoded is kept, so applying it again to a task that has changed in the
    meantime costs next to nothing.
    """

    def __init__(
        self,
        encoder: Encoder,
        data: LabelledSet | None,
        *,
        relabelling: Relabelling,
        multi_label: bool,
        forget: ImageSource | Iterable[ImageSource] = (),
        descriptions: Descriptions | None = None,
        skip_unreadable: bool = False,
        progress: Progress = silent,
    ):
        self._backbone = encoder.backbone
        self._data = data
        self._relabelling = relabelling
        self._multi_label = multi_label
        self._unwanted = read_unwanted(forget, self._backbone.preprocessing)
        self._descriptions = descriptions
        self._skip_unreadable = skip_unreadable
        self._progress = progress
        self._arrivals = Arrivals(encoder, progress)
        for digest, source in (pair for each in self._unwanted for pair in each.pictures.items()):
            self._arrivals.offer(digest, partial(decode, source, self._backbone.preprocessing))
        self._texts: dict[str, Tensor] = {}
        self._described: dict[tuple[str, ...], Mapping[str, str]] = {}
        if data is None and not (relabelling or self._unwanted or descriptions):
            raise UsageError(
                "There is nothing to change. Give images to add, or --rename, --drop or --forget."
            )

    def applied(self, before: Examples) -> Edited:
        """Every name is checked before the new images go through the model."""
        given = self._data.classes if self._data else ()
        spellings = distinct_labels([*before.classes.names, *given])
        self._relabelling.check(spellings)
        new = self._decoded
        before = self._arrivals.recognised(before)
        old_rows = _rows(before, before.classes.names, before.given_groups, range(len(before)))
        new_rows = _rows(new, new.data.classes, new.groups, new.train.tolist()) if new else []
        names = dict.fromkeys(before.unkept.tolist(), ()) | _names(new_rows + old_rows)
        forgotten = digests_to_forget(names, self._unwanted)
        rows = [row for row in _joined(old_rows, new_rows) if self._stays(row, forgotten)]
        present = {key for row in rows for key in row.labels if not self._relabelling.drops(key)}
        fates = self._relabelling.fates([name for name in spellings if label_key(name) in present])
        if not fates:
            raise DikiError(
                "This would leave the task with no class, so nothing was changed. To delete the "
                "whole task, use `diki remove`."
            )

        origins = [_origin(fate, before.classes) for fate in fates]
        classes = self._classes(fates, origins, before.classes)
        targets = {source: at for at, fate in enumerate(fates) for source in fate.sources}
        labels = [[targets[key] for key in row.labels & present] for row in rows]
        digests = torch.tensor([row.digest for row in rows])
        after = replace(
            before,
            features=self._features(before, digests.tolist()),
            targets=as_targets(labels, len(fates), multi_label=self._multi_label),
            digests=digests,
            groups=torch.arange(len(rows)),
            given_groups=torch.tensor([row.group for row in rows]),
            sizes=torch.tensor([row.size for row in rows]),
            names=tuple(row.names for row in rows),
            classes=classes,
            unkept=before.unkept[~torch.isin(before.unkept, torch.tensor([*forgotten]))],
        )
        if tuning := before.tuning:
            texts = [
                self._backbone.scale * text if origin is None else tuning.texts[origin]
                for origin, text in zip(origins, classes.texts, strict=True)
            ]
            after = replace(after, tuning=replace(tuning, texts=torch.stack(texts)))
        changes = self._changes(old_rows, new_rows, forgotten, before.classes, fates)
        warnings = [*self._warnings(before, after, new_rows, forgotten), *self._doubts(changes)]
        described = dict(zip(classes.names, classes.descriptions, strict=True))
        if new_classes := {name: described[name] for name in changes.new_classes}:
            warnings += report_prompts(
                new_classes, classes.template, are_read=classes.has_zero_shot
            )
        return Edited(after, changes, warnings)

    @cached_property
    def _decoded(self) -> DecodedSet | None:
        if self._data is None:
            return None
        decoded = decode_set(
            self._data,
            None,
            self._backbone.preprocessing,
            skip_unreadable=self._skip_unreadable,
            progress=self._progress,
        )
        for row in decoded.train.tolist():
            self._arrivals.offer(int(decoded.digests[row]), partial(decoded.image, row))
        return decoded

    def _stays(self, row: _Row, forgotten: set[int]) -> bool:
        """An image goes with its class, but outlives a tag."""
        dropped = not self._multi_label and any(map(self._relabelling.drops, row.labels))
        return row.digest not in forgotten and not dropped

    def _features(self, before: Examples, digests: list[int]) -> Features:
        """An image that the task already has needs no pass."""
        known = before.digests.tolist()
        features = before.features
        if missing := sorted(set(digests) - set(known)):
            features = Features.join([features, self._arrivals.features(missing, before)])
        positions = {each: row for row, each in enumerate(known + missing)}
        return features[[positions[each] for each in digests]]

    def _classes(self, fates: list[Fate], origins: list[int | None], old: Classes) -> Classes:
        """A class keeps a description of its own through a rename. Others follow their name."""
        kept = {
            label_key(fate.name): old.descriptions[origin]
            for fate, origin in zip(fates, origins, strict=True)
            if origin is not None and old.descriptions[origin] != old.names[origin]
        }
        names = tuple(fate.name for fate in fates)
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
        old_rows: list[_Row],
        new_rows: list[_Row],
        forgotten: set[int],
        old: Classes,
        fates: list[Fate],
    ) -> Changes:
        had = {row.digest for row in old_rows}
        labelled = {(row.digest, row.labels) for row in old_rows}
        taken = [row for row in new_rows if self._stays(row, forgotten)]
        arrived = {row.digest for row in taken}
        became = {source: fate.name for fate in fates for source in fate.sources}
        return Changes(
            added=sum(row.digest not in had for row in taken),
            relabelled=sum(r.digest in had and (r.digest, r.labels) not in labelled for r in taken),
            removed=sum(
                r.digest not in arrived and not self._stays(r, forgotten) for r in old_rows
            ),
            new_classes=[f.name for f in fates if old.positions.keys().isdisjoint(f.sources)],
            removed_classes=[name for name in old.names if label_key(name) not in became],
            renamed={
                name: became[label_key(name)]
                for name in old.names
                if became.get(label_key(name), name) != name
            },
        )

    def _warnings(
        self, before: Examples, after: Examples, new_rows: list[_Row], forgotten: set[int]
    ) -> list[str]:
        warnings = []
        if new := self._decoded:
            known = before.classes.positions
            unborn = [name for name in new.empty_classes if label_key(name) not in known]
            warnings += [*new.warnings, *report_empty(unborn)]
        if refused := sum(not self._stays(row, forgotten) for row in new_rows):
            warnings.append(
                f"{refused} of the given images were not added, since this update also forgets "
                "them or drops their class. To teach a class anew, drop it in an update of its own."
            )
        gone = {*forgotten, *before.digests.tolist()} - {*after.digests.tolist()}
        if before.tuning and (trained := gone.intersection(before.tuning.digests.tolist())):
            warnings.append(
                f"The branch trained on {len(trained)} of the removed images. It stays as it is, "
                "with their hashes. To be rid of that too, learn the task anew with --replace."
            )
        return warnings

    def _doubts(self, changes: Changes) -> list[str]:
        if not self._multi_label:
            return doubts_of_classes(changes.new_classes)
        if not changes.new_classes:
            return []
        return [
            f"Earlier images count as lacking the new tags ({listed(changes.new_classes)}). Give "
            "those that show one again, with all their tags; `diki audit` finds them."
        ]


def _rows(
    data: Examples | DecodedSet, classes: Sequence[str], groups: Tensor, rows: Iterable[int]
) -> list[_Row]:
    keys = [label_key(name) for name in classes]
    digests, labels, given = data.digests.tolist(), as_labels(data.targets), groups.tolist()
    sizes = data.sizes.tolist()
    return [
        _Row(digests[r], frozenset(keys[at] for at in labels[r]), data.names[r], given[r], sizes[r])
        for r in rows
    ]


def _names(rows: list[_Row]) -> dict[int, tuple[str, ...]]:
    """All the names of each picture, by digest."""
    names: dict[int, dict[str, None]] = defaultdict(dict)
    for row in rows:
        names[row.digest] |= dict.fromkeys(row.names)
    return {digest: tuple(each) for digest, each in names.items()}


def _joined(old: list[_Row], new: list[_Row]) -> list[_Row]:
    """A picture that comes again takes its new label, and keeps its old names and group."""
    earlier, arrived = _names(old), _names(new)
    groups = {row.digest: row.group for row in old}
    rows = [row for row in old if row.digest not in arrived]
    for row in new:
        lapsed = [name for name in earlier.get(row.digest, ()) if name not in arrived[row.digest]]
        group = row.group or groups.get(row.digest, 0)
        rows.append(row._replace(names=(*row.names, *lapsed), group=group))
    return rows


def _origin(fate: Fate, old: Classes) -> int | None:
    """The old class that this one carries on: the one merged into, or the only one renamed."""
    sources = [source for source in fate.sources if source in old.positions]
    if label_key(fate.name) in sources:
        return old.positions[label_key(fate.name)]
    return old.positions[sources[0]] if len(sources) == 1 else None
