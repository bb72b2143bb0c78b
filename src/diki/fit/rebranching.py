"""Giving a stored task a new branch, or taking its branch away."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import cast

from diki.data.batches import Decoded
from diki.data.decoded_set import as_labels
from diki.data.images import ImageSource
from diki.data.labelled import LabelledSet, LazyImages
from diki.data.labels import label_key
from diki.encode.encoder import Encoder
from diki.encode.features import ADAPTED
from diki.errors import DikiError
from diki.fit.edit import carried, features_by_digest
from diki.fit.learn import learn_task
from diki.fit.new_images import NewImageFeatures
from diki.fit.outcome import LEAST_TO_HOLD_OUT
from diki.fit.settings import Settings
from diki.progress import Progress
from diki.task.examples import Examples

Reader = Callable[[int], Decoded]  # an example's picture, by digest


class NewBranch:
    """It trains as `learn` does, on the examples as they were when it began."""

    def __init__(self, encoder: Encoder, examples: Examples, read: Reader, progress: Progress):
        classes, digests = examples.classes, examples.digests.tolist()
        data = LabelledSet(
            "the task",
            LazyImages(cast(Callable[[int], ImageSource], read), digests),
            as_labels(examples.targets),
            classes.names,
            dict(zip(map(label_key, classes.names), classes.descriptions, strict=True)),
            groups=[str(group) for group in examples.groups.tolist()],
        )
        settings = Settings.of("diki-plus", template=classes.template, seed=examples.seed)
        trained = learn_task(
            encoder,
            data,
            None,
            settings,
            preprocessing=examples.preprocessing,
            skip_unreadable=True,
            progress=progress,
        ).examples
        if trained is None or trained.tuning is None:
            raise DikiError(
                f"A branch needs two classes, and {LEAST_TO_HOLD_OUT} distinct pictures in one of "
                "them. Add more pictures."
            )
        self._trained, self._tuning = trained, trained.tuning
        self._backbone, self._read = encoder.backbone, read
        self._new_features = NewImageFeatures(encoder, progress)

    def given_to(self, examples: Examples) -> Examples:
        """They may have changed meanwhile. Those that came since go through the branch now."""
        digests, classes = examples.digests.tolist(), examples.classes
        for digest in set(digests).difference(self._trained.digests.tolist()):
            self._new_features.offer(digest, partial(self._read, digest))
        forebears = [self._trained.classes.positions.get(label_key(name)) for name in classes.names]
        return replace(
            examples,
            features=features_by_digest(digests, self._trained, self._new_features.features),
            method="diki-plus",
            tuning=carried(self._tuning, forebears, classes, self._backbone),
        )


def without_branch(examples: Examples) -> Examples:
    frozen = [part for part in examples.features.parts if part != ADAPTED]
    return replace(examples, features=examples.features.only(frozen), method="ridge", tuning=None)
