"""Changing a task's examples: images are added first, then forgotten, dropped and renamed.

`Update` reads and checks what a user gives. `apply_changes` does the work, and `fit_task` then
makes the new task of the result.
"""

from collections.abc import Callable, Collection, Container, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import NamedTuple

import torch
from torch import Tensor

from diki.backbone.encoder import Features
from diki.backbone.model import Backbone
from diki.data.descriptions import Descriptions, describe
from diki.data.images import ImageSource, Preprocessing, decode
from diki.data.labelled import LabelledSet
from diki.data.labels import (
    distinct_labels,
    label_key,
    report_joined_tags,
    report_prompts,
    tidy_label,
)
from diki.errors import DikiError, UsageError, listed
from diki.model.examples import LEAST_TO_HOLD_OUT, Classes, Examples, check_count
from diki.model.forget import ForgetRequest, Names, digests_to_forget, names_of, read_unwanted
from diki.model.frames import inspecting, with_frames
from diki.model.pictures import Pictures, decode_sets, report_empty
from diki.results import Changes

_ROUNDING = 0.25  # of the way to the next example, a picture's features may be off by

Encode = Callable[[Tensor, Examples], Features]  # pictures by digest, as those examples were


class Renaming:
    """Which classes are dropped, renamed or merged. It all happens at once, so two can swap."""

    def __init__(
        self, rename: Mapping[str, str] | None = None, drop: str | Iterable[str] | None = None
    ):
        rename, drop = rename or {}, [drop] if isinstance(drop, str) else list(drop or ())
        distinct_labels([*rename, *rename.values(), *drop])  # refuses what is no label
        self.asked = [*rename, *drop]
        self._dropped = {label_key(name) for name in drop}
        self._renamed: dict[str, str] = {}
        for old, new in rename.items():
            if label_key(old) in self._dropped:
                raise UsageError(f"The class {old!r} is both renamed and dropped. Choose one.")
            if self._renamed.setdefault(label_key(old), tidy_label(new)) != tidy_label(new):
                raise UsageError(f"The class {old!r} is given two new names. Choose one.")

    def check(self, classes: Sequence[str]) -> None:
        known = {label_key(name) for name in classes}
        if unknown := [name for name in self.asked if label_key(name) not in known]:
            raise DikiError(
                f"The task has no class {listed(unknown)}, so nothing was changed. "
                f"Its classes are {listed(classes)}."
            )

    def drops(self, name: str) -> bool:
        return label_key(name) in self._dropped

    def new_names(self, classes: Sequence[str]) -> dict[str, str]:
        """Map each class that stays to its new name. One that is merged into keeps its spelling."""
        spellings: dict[str, str] = {}
        became = {}
        for old in sorted(classes, key=lambda name: label_key(name) in self._renamed):
            if not self.drops(old):
                new = self._renamed.get(label_key(old), old)
                became[old] = spellings.setdefault(label_key(new), new)
        distinct_labels(spellings.values())  # refuses too many
        return became


class Updated(NamedTuple):
    examples: Examples
    changes: Changes
    warnings: list[str]
    unforgotten: int = 0  # images that the user wants forgotten, and that the branch trained on
    forgotten: Collection[int] = ()  # digests
    given: Sequence[int] = ()  # the digests of the images that came with it


class Update:
    """One call of `update`. It keeps what it has decoded and encoded.

    So applying it again, to a task that has changed in the meantime, costs little.
    """

    def __init__(
        self,
        pictures: Pictures,
        data: LabelledSet | None,
        *,
        renaming: Renaming | None = None,
        forget: Iterable[ImageSource] = (),
        earlier: Callable[[], Names] = dict,
        descriptions: Descriptions | None = None,
        absent_before: Iterable[str] = (),
        good: str | bool | None = None,
        skip_unreadable: bool = False,
    ):
        """`earlier` lists what the task's history holds, which can be forgotten too."""
        check_count(len(data or ()))
        self._data, self._skip_unreadable = data, skip_unreadable
        self._renaming, self._unwanted = renaming or Renaming(), list(forget)
        self._descriptions, self._absent_before = descriptions, list(absent_before)
        self._pictures, self._good, self._earlier = pictures, good, earlier
        if good is True:
            raise UsageError("Give the name of the good class, or False for none.")
        self._read: dict[Preprocessing, tuple[Examples, list[ForgetRequest], list[str]]] = {}
        others = data, self._unwanted, descriptions, self._absent_before, good is not None
        self._only_renames = not any(others)
        if self._only_renames and not self._renaming.asked:
            raise UsageError(
                "There is nothing to change. Give images to add, or --rename, --drop or --forget."
            )

    def renamed(self, classes: Classes) -> tuple[Classes, Changes] | None:
        """Rename the classes in place, if that is all that the update does. It takes no fit."""
        if not self._only_renames:
            return None
        self._renaming.check(classes.names)
        became = self._renaming.new_names(classes.names)
        if len(set(became.values())) < len(classes):
            return None
        renamed = {old: became[old] for old in classes.names if old != became[old]}
        names = tuple(became[name] for name in classes.names)
        return replace(classes, names=names), Changes(0, 0, 0, [], [], renamed)

    def applied(self, before: Examples) -> Updated:
        """Change the examples. Every name is checked before any image goes through the model."""
        pictures, data = self._pictures, self._data
        shown = sorted({*data.classes} - {*data.empty_classes}) if data else []
        self._renaming.check(distinct_labels([*before.classes.names, *shown]))
        if (view := before.preprocessing) not in self._read:
            self._read[view] = self._read_under(view)
        new, unwanted, warnings = self._read[view]
        before = replace(before, preprocessing=new.preprocessing)
        before = with_digests(before, pictures, pictures.features_like)
        forgotten = set()
        if unwanted:
            forgotten = digests_to_forget(_names(before, new), self._earlier(), unwanted)
        updated = apply_changes(
            before,
            new,
            pictures.backbone,
            pictures.features_like,
            forgotten=forgotten,
            renaming=self._renaming,
            descriptions=self._descriptions,
            absent_before=self._absent_before,
        )
        after, changes, notes = updated.examples, updated.changes, updated.warnings
        if isinstance(self._good, str):
            after = inspecting(after, self._good, pictures)
        elif self._good is False:
            after = replace(after, frames=None)
        elif after.frames:
            after = with_frames(after, pictures)
        elif before.frames:
            notes.append("The good class is gone, so the task no longer looks for defects.")
        empty = report_empty(data.classes if data else (), before.classes, new.classes)
        classes, warnings = after.classes, [*warnings, *empty, *notes]
        described = classes.described
        if added := {name: described[name] for name in changes.new_classes}:
            warnings += [] if classes.multi_label else report_joined_tags([*added])
            warnings += report_prompts(added, classes.template, are_read=classes.has_zero_shot)
        return updated._replace(examples=after, warnings=warnings)

    def _read_under(self, view: Preprocessing) -> tuple[Examples, list[ForgetRequest], list[str]]:
        """Read the images to add and to forget, as a task with that preprocessing sees them."""
        unwanted = read_unwanted(self._unwanted, view)
        for digest, source in (pair for each in unwanted for pair in each.pictures.items()):
            self._pictures.offer(digest, partial(decode, source, view))
        if self._data is None:
            return Examples.of(Classes.named(()), view, []), unwanted, []
        skip = self._skip_unreadable
        new, _, warnings = decode_sets(self._pictures, self._data, None, view, skip)
        return new, unwanted, warnings


def apply_changes(
    before: Examples,
    new: Examples,
    backbone: Backbone,
    encode: Encode,
    *,
    forgotten: Collection[int] = (),
    renaming: Renaming | None = None,
    descriptions: Descriptions | None = None,
    absent_before: Sequence[str] = (),
) -> Updated:
    """Add `new`, which needs no features, and then forget, drop and rename among old and new alike.

    A picture that comes again takes its new label. An image goes with its class, but outlives a
    tag. `absent_before` names tags that the earlier examples are known to lack.
    """
    renaming, unwanted = renaming or Renaming(), torch.tensor([*forgotten], dtype=torch.long)
    both = _joined(before, new)
    is_new = torch.arange(len(both)) >= len(before)
    is_replaced = ~is_new & torch.isin(both.digests, new.digests)
    stays = ~is_replaced & ~torch.isin(both.digests, unwanted)
    if not both.classes.multi_label:
        stays &= ~torch.tensor([renaming.drops(name) for name in both.classes.names])[both.targets]
    kept = both.take(stays)
    check_count(len(kept))

    sources = _sources(kept, renaming)
    predecessors = [_predecessor(name, its, before.classes) for name, its in sources.items()]
    classes = _classes(tuple(sources), predecessors, before.classes, descriptions, backbone)
    moved = {at: position for position, its in enumerate(sources.values()) for at in its}
    labels = [tuple(moved[at] for at in its if at in moved) for its in kept.labels]
    targets = classes.targets(labels)
    tuning = before.tuning and before.tuning.for_classes(classes, predecessors, backbone.scale)
    frames = before.frames
    after = replace(
        kept,
        frames=replace(frames, good=moved[frames.good])
        if frames and frames.good in moved
        else None,
        unchecked=_unchecked(kept, sources, targets, absent_before),
        features=_features_by_digest(kept.digests, before, encode),
        targets=targets,
        classes=classes,
        tuning=tuning,
        other_digests=before.other_digests[~torch.isin(before.other_digests, unwanted)],
    )
    arrived = both.take(stays & is_new)
    changes = _count_changes(before, stays[~is_new], arrived, sources)
    unforgotten = len(tuning.trained_on(forgotten)) if tuning else 0
    warnings = _report_refused(len(new) - len(arrived))
    return Updated(after, changes, warnings, unforgotten, forgotten, arrived.digests.tolist())


def with_digests(examples: Examples, offered: Container[int], encode: Encode) -> Examples:
    """Give an example that has no digest that of an offered picture whose features it has.

    Only a migrated task has such examples: it knew its pictures, but not which example each is.
    """
    nameless = (examples.digests < 0).nonzero()[:, 0]
    again = torch.tensor([each for each in examples.other_digests.tolist() if each in offered])
    if not len(nameless) or not len(again):
        return examples
    parts = examples.features.parts
    stored = examples.features[nameless].matrix(parts).double()
    gaps, nearest = torch.cdist(encode(again, examples).matrix(parts).double(), stored).min(0)
    same = gaps < rounding_of(stored)
    digests = examples.digests.index_put((nameless[same],), again[nearest[same]])
    return replace(examples, digests=digests)


def rounding_of(features: Tensor) -> Tensor:
    """Give, for each row, the distance within which features are of that very picture."""
    apart = torch.cdist(features.double(), features.double())
    return _ROUNDING * apart.masked_fill(apart < 1e-6, torch.inf).amin(1)


def _names(old: Examples, new: Examples) -> Names:
    names = names_of(old)
    for each, its in new.origins_by_digest().items():
        names[each] = (*its, *names.get(each, ()))
    return names


def _joined(old: Examples, new: Examples) -> Examples:
    """Put the new rows below the old, and the new classes after the old, without features.

    A picture that comes again keeps its old origins, and its old group unless it has a new one.
    """
    names = distinct_labels([*old.classes.names, *new.classes.names])
    classes = Classes.named(names, multi_label=old.classes.multi_label)
    moved = [classes.positions[label_key(name)] for name in new.classes.names]
    labels = [*old.labels, *(tuple(sorted(moved[at] for at in its)) for its in new.labels)]
    earlier, arrived = old.origins_by_digest(), new.origins_by_digest()
    origins = [
        (*its, *(it for it in earlier.get(each, ()) if it not in arrived[each]))
        for each, its in zip(new.digests.tolist(), new.origins, strict=True)
    ]
    had = dict(zip(old.digests.tolist(), old.given_groups.tolist(), strict=True))
    groups = torch.tensor([had.get(each, 0) for each in new.digests.tolist()], dtype=torch.long)
    both = Examples.of(
        classes,
        old.preprocessing,
        labels,
        digests=torch.cat([old.digests, new.digests]),
        sketches=torch.cat([old.sketches, new.sketches]),
        sizes=torch.cat([old.sizes, new.sizes]),
        given_groups=torch.cat(
            [old.given_groups, new.given_groups.where(new.given_groups > 0, groups)]
        ),
        origins=(*old.origins, *origins),
        method=old.method,
        seed=old.seed,
    )
    both.unchecked[: len(old)] = True  # no one has said whether an earlier image has a new tag
    both.unchecked[: len(old), : old.unchecked.shape[1]] = old.unchecked
    return both


def _features_by_digest(digests: Tensor, known: Examples, encode: Encode) -> Features:
    """Gather features for those pictures. Only those that are not among `known` are encoded."""
    new = digests[~torch.isin(digests, known.digests)].unique()
    found = encode(new, known) if len(new) else known.features[:0]
    positions = {each: row for row, each in enumerate(torch.cat([known.digests, new]).tolist())}
    rows = torch.tensor([positions[each] for each in digests.tolist()])
    parts = known.features.parts.items()  # one at a time, which spares a copy of them all
    return Features({part: torch.cat([old, found.parts[part]])[rows] for part, old in parts})


def _sources(examples: Examples, renaming: Renaming) -> dict[str, list[int]]:
    """List the classes after the change, in order, each with the present ones that it takes in."""
    names = examples.classes.names
    present = sorted({label for labels in examples.labels for label in labels})
    if not (became := renaming.new_names([names[at] for at in present])):
        raise DikiError(
            "This would leave the task with no class, so nothing was changed. To delete the "
            "whole task, use `diki remove`."
        )
    sources: dict[str, list[int]] = {name: [] for name in sorted(became.values(), key=label_key)}
    for at in present:
        if names[at] in became:
            sources[became[names[at]]].append(at)
    return sources


def _count_changes(
    before: Examples, stays: Tensor, arrived: Examples, sources: dict[str, list[int]]
) -> Changes:
    """`stays` marks rows of `before`. The classes of `arrived` and `sources` start with its own."""
    old, again = before.classes.names, torch.isin(arrived.digests, before.digests)
    had = set(zip(before.digests.tolist(), before.labels, strict=True))
    differs = [
        pair not in had for pair in zip(arrived.digests.tolist(), arrived.labels, strict=True)
    ]
    became = {old[at]: name for name, its in sources.items() for at in its if at < len(old)}
    return Changes(
        added=int((~again).sum()),
        relabelled=sum(compress(differs, again.tolist())),
        removed=int((~stays & ~torch.isin(before.digests, arrived.digests)).sum()),
        new_classes=[name for name, its in sources.items() if min(its) >= len(old)],
        removed_classes=[name for name in old if name not in became],
        renamed={name: became[name] for name in old if became.get(name, name) != name},
    )


def _unchecked(
    examples: Examples, sources: dict[str, list[int]], targets: Tensor, absent: Sequence[str]
) -> Tensor:
    """Mark the tags that each image teaches nothing of, once the tags are merged."""
    positions = examples.classes.positions if examples.classes.multi_label else {}
    staying = {at for its in sources.values() for at in its}
    if unknown := [name for name in absent if positions.get(label_key(name)) not in staying]:
        raise DikiError(
            f"The task has no tag {listed(unknown)} for --absent-before. Check its name."
        )
    if not positions:
        return examples.unchecked
    unchecked = examples.unchecked.clone()
    unchecked[:, [positions[label_key(name)] for name in absent]] = False
    unchecked = torch.stack([unchecked[:, its].all(1) for its in sources.values()], 1) & ~targets
    is_one_sided = unchecked.any(0) & ((~unchecked & ~targets).sum(0) < LEAST_TO_HOLD_OUT)
    if one_sided := [*compress(sources, is_one_sided)]:
        raise DikiError(
            f"Too few images would be known to lack the tags {listed(one_sided)}, so nothing "
            f"was changed. Also give {LEAST_TO_HOLD_OUT} images without them; earlier ones "
            "will do. If no earlier image shows a tag, say so with --absent-before TAG."
        )
    return unchecked


def _predecessor(name: str, sources: list[int], old: Classes) -> int | None:
    """Find the old class that this one carries on: the one merged into, or the only one renamed."""
    sources = [at for at in sources if at < len(old)]
    if (same := old.positions.get(label_key(name))) in sources:
        return same
    return sources[0] if len(sources) == 1 else None


def _classes(
    names: tuple[str, ...],
    predecessors: list[int | None],
    old: Classes,
    descriptions: Descriptions | None,
    backbone: Backbone,
) -> Classes:
    """A class keeps a description of its own through a rename. Only new prompts are encoded."""
    described = {
        label_key(name): old.descriptions[at]
        for name, at in zip(names, predecessors, strict=True)
        if at is not None and old.descriptions[at] != old.names[at]
    }
    if descriptions:
        described |= describe(LabelledSet("the task", [], [], names), descriptions).descriptions
    words = tuple(described.get(label_key(name), name) for name in names)
    classes = replace(old, names=names, descriptions=words)
    texts = dict(zip(old.prompts, old.texts, strict=True))
    if new := [each for each in classes.prompts if each not in texts]:
        texts.update(zip(new, backbone.class_texts(new), strict=True))
    return replace(classes, texts=torch.stack([texts[each] for each in classes.prompts]))


def _report_refused(count: int) -> list[str]:
    warning = (
        f"{count} of the given images were not added, since this update also forgets them or "
        "drops their class. To teach a class anew, drop it in an update of its own."
    )
    return [warning] if count else []
