"""An update: what a user gives, read and checked, as an edit of a task's examples."""

from collections.abc import Iterable
from functools import cached_property, partial
from typing import NamedTuple

from diki.data.batches import decode
from diki.data.decoded_set import DecodedSet, decode_set, report_empty
from diki.data.descriptions import Descriptions, report_prompts
from diki.data.images import ImageSource
from diki.data.labelled import LabelledSet
from diki.data.labels import distinct_labels, label_key
from diki.data.tags import doubts_of_classes
from diki.encode.encoder import Encoder
from diki.errors import UsageError, listed
from diki.fit.edit import Edit, Row, names_by_digest, rows_of_examples, rows_of_set
from diki.fit.forgetting import digests_to_forget, read_unwanted
from diki.fit.new_images import NewImageFeatures, recognised
from diki.fit.relabelling import Relabelling
from diki.progress import Progress, silent
from diki.results import Changes
from diki.task.classes import Classes
from diki.task.examples import Examples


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
        skip_unreadable: bool = False,
        progress: Progress = silent,
    ):
        self._preprocessing = encoder.backbone.preprocessing
        self._data = data
        self._relabelling = relabelling
        self._unwanted = read_unwanted(forget, self._preprocessing)
        self._skip_unreadable = skip_unreadable
        self._progress = progress
        self._new_features = NewImageFeatures(encoder, progress)
        for digest, source in (pair for each in self._unwanted for pair in each.pictures.items()):
            self._new_features.offer(digest, partial(decode, source, self._preprocessing))
        self._edit = Edit(encoder.backbone, self._new_features.features, relabelling, descriptions)
        if data is None and not (relabelling or self._unwanted or descriptions):
            raise UsageError(
                "There is nothing to change. Give images to add, or --rename, --drop or --forget."
            )

    def applied(self, before: Examples) -> Edited:
        """Every name is checked before the new images go through the model."""
        given = self._data.classes if self._data else ()
        empty = self._data.empty_classes if self._data else []
        shown = [name for name in given if name not in empty]
        self._relabelling.check(distinct_labels([*before.classes.names, *shown]))
        new_rows = rows_of_set(self._decoded) if self._decoded else []
        before = recognised(before, self._new_features.offered, self._new_features.features)
        names = dict.fromkeys(before.unkept.tolist(), ())
        forgotten = digests_to_forget(
            names | names_by_digest(new_rows + rows_of_examples(before)), self._unwanted
        )
        after, changes = self._edit.applied(before, given, new_rows, forgotten)
        warnings = self._warnings(before, after, new_rows, forgotten)
        return Edited(after, changes, warnings + _doubts(after.classes, changes.new_classes))

    @cached_property
    def _decoded(self) -> DecodedSet | None:
        if self._data is None:
            return None
        decoded = decode_set(
            self._data,
            None,
            self._preprocessing,
            skip_unreadable=self._skip_unreadable,
            progress=self._progress,
        )
        for row in decoded.train.tolist():
            self._new_features.offer(int(decoded.digests[row]), partial(decoded.image, row))
        return decoded

    def _warnings(
        self, before: Examples, after: Examples, new_rows: list[Row], forgotten: set[int]
    ) -> list[str]:
        warnings = []
        if new := self._decoded:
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
    if not classes.multi_label:
        return [*doubts_of_classes(new), *prompts]
    return [
        f"Earlier images count as lacking the new tags ({listed(new)}). Give those that show one "
        "again, with all their tags; `diki audit` finds them.",
        *prompts,
    ]
