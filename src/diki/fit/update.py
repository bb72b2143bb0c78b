"""An update: what a user gives, read and checked, as an edit of a task's examples."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from diki.data.batches import decode
from diki.data.decoded_set import DecodedSet, decode_set, report_empty
from diki.data.descriptions import Descriptions, report_prompts
from diki.data.folders import as_many
from diki.data.images import ImageSource
from diki.data.labelled import LabelledSet
from diki.data.labels import distinct_labels, label_key
from diki.data.preprocessing import Preprocessing
from diki.data.tags import doubts_of_classes
from diki.encode.encoder import Encoder
from diki.errors import UsageError
from diki.fit.edit import Edit, Row, origins_by_digest, rows_of_examples, rows_of_set
from diki.fit.forgetting import ForgetRequest, digests_to_forget, read_unwanted
from diki.fit.new_images import NewImageFeatures, recognised
from diki.fit.relabelling import Relabelling
from diki.progress import Progress, silent
from diki.results import Changes
from diki.task.classes import Classes
from diki.task.examples import Examples, check_count


class Edited(NamedTuple):
    examples: Examples
    changes: Changes
    warnings: list[str]


class Update:
    """What it has decoded and encoded is kept.

    So applying it again, to a task that has changed in the meantime, costs next to nothing.
    """

    def __init__(
        self,
        encoder: Encoder,
        data: LabelledSet | None,
        *,
        relabelling: Relabelling,
        forget: ImageSource | Iterable[ImageSource] = (),
        descriptions: Descriptions | None = None,
        absent_before: Iterable[str] = (),
        skip_unreadable: bool = False,
        progress: Progress = silent,
    ):
        check_count(len(data or ()))
        self._data = data
        self._relabelling = relabelling
        self._unwanted = list(as_many(forget))
        self._skip_unreadable = skip_unreadable
        self._progress = progress
        self._new_features = NewImageFeatures(encoder, progress)
        self._read: dict[Preprocessing, tuple[DecodedSet | None, list[ForgetRequest]]] = {}
        absent_before = [*absent_before]
        self._edit = Edit(
            encoder.backbone, self._new_features.features, relabelling, descriptions, absent_before
        )
        self._is_more = bool(data or self._unwanted or descriptions or absent_before)
        if not (self._is_more or relabelling):
            raise UsageError(
                "There is nothing to change. Give images to add, or --rename, --drop or --forget."
            )

    def renamed(self, classes: Classes) -> tuple[Classes, Changes] | None:
        """The classes in their order, if all that it does is to give some of them other names.

        That takes no fit, since each class keeps its prompt.
        """
        if self._is_more:
            return None
        self._relabelling.check(classes.names)
        merges = self._relabelling.merged(classes.names)
        if len(merges) < len(classes) or any(map(self._relabelling.drops, classes.names)):
            return None
        became = {merged.sources[0]: merged.name for merged in merges}
        names = tuple(became[label_key(name)] for name in classes.names)
        renamed = {old: new for old, new in zip(classes.names, names, strict=True) if old != new}
        return replace(classes, names=names), Changes(0, 0, 0, [], [], renamed)

    def applied(self, before: Examples) -> Edited:
        """Every name is checked before the new images go through the model."""
        given = self._data.classes if self._data else ()
        empty = self._data.empty_classes if self._data else []
        shown = [name for name in given if name not in empty]
        self._relabelling.check(distinct_labels([*before.classes.names, *shown]))
        decoded, unwanted = self._read_under(before.preprocessing)
        new_rows = rows_of_set(decoded) if decoded else []
        before = replace(before, preprocessing=(decoded or before).preprocessing)
        before = recognised(before, self._new_features.offered, self._new_features.features)
        names = dict.fromkeys(before.unkept.tolist(), ())
        forgotten = digests_to_forget(
            names | origins_by_digest(new_rows + rows_of_examples(before)), unwanted
        )
        after, changes = self._edit.applied(before, given, new_rows, forgotten)
        warnings = self._warnings(before, after, decoded, new_rows, forgotten)
        return Edited(after, changes, warnings + _doubts(after.classes, changes.new_classes))

    def _read_under(
        self, preprocessing: Preprocessing
    ) -> tuple[DecodedSet | None, list[ForgetRequest]]:
        """The images to add and to forget, as a task with that preprocessing sees them."""
        if preprocessing in self._read:
            return self._read[preprocessing]
        decoded, offer = None, self._new_features.offer
        unwanted = read_unwanted(self._unwanted, preprocessing)
        for digest, source in (pair for each in unwanted for pair in each.pictures.items()):
            offer(digest, partial(decode, source, preprocessing))
        if self._data is not None:
            decoded = decode_set(
                self._data,
                None,
                preprocessing,
                skip_unreadable=self._skip_unreadable,
                progress=self._progress,
            )
            for row in decoded.train.tolist():
                offer(int(decoded.digests[row]), partial(decoded.image, row))
        self._read[preprocessing] = decoded, unwanted
        return decoded, unwanted

    def _warnings(
        self,
        before: Examples,
        after: Examples,
        new: DecodedSet | None,
        new_rows: list[Row],
        forgotten: set[int],
    ) -> list[str]:
        warnings = []
        if new:
            known = before.classes.positions
            still_empty = [name for name in new.empty_classes if label_key(name) not in known]
            warnings += [*new.warnings, *report_empty(still_empty)]
        if refused := sum(not self._edit.keeps(row, before, forgotten) for row in new_rows):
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


def _doubts(classes: Classes, new: list[str]) -> list[str]:
    if not new:
        return []
    described = classes.described
    prompts = report_prompts(
        {name: described[name] for name in new}, classes.template, are_read=classes.has_zero_shot
    )
    return prompts if classes.multi_label else [*doubts_of_classes(new), *prompts]
