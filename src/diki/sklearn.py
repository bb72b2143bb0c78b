"""One task as a scikit-learn classifier, whose X is images."""

import os
from dataclasses import replace
from functools import lru_cache
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets, unique_labels
from sklearn.utils.validation import check_is_fitted, column_or_1d

from diki.backbone.cache import FeatureCache
from diki.backbone.encoder import Encoder
from diki.backbone.hardware import Hardware
from diki.backbone.model import Backbone
from diki.backbone.record import BackboneRecord
from diki.data.images import ImageSource, from_bgr
from diki.data.labelled import LabelledSet
from diki.data.labels import DEFAULT_TEMPLATE, label_key
from diki.data.tables import as_seen
from diki.defaults import BACKBONE
from diki.errors import UsageError, listed
from diki.model.learn import learn_task
from diki.model.pictures import Pictures
from diki.model.predictions import probabilities_of
from diki.model.question import Question
from diki.model.task import Fitted, fit_task
from diki.model.training import Settings
from diki.model.update import Update

__all__ = ["DikiClassifier"]


class DikiClassifier(ClassifierMixin, BaseEstimator):
    """A scikit-learn classifier of images.

    X is a sequence of paths, bytes, PIL images or uint8 arrays, or one column of them. The
    parameters are those of `Bank.create` and `Bank.learn`. With `cache`, a folder, each image goes
    through the model once, however many folds it is in. A pickle holds the task, and not the
    backbone.
    """

    def __init__(
        self,
        backbone: str | os.PathLike[str] = BACKBONE,
        *,
        method: str = "ridge",
        template: str = DEFAULT_TEMPLATE,
        seed: int = 0,
        device: str | None = None,
        precision: str | None = None,
        batch_size: int | None = None,
        cache: str | os.PathLike[str] | None = None,
        bgr: bool = False,
    ):
        self.backbone = backbone
        self.method = method
        self.template = template
        self.seed = seed
        self.device = device
        self.precision = precision
        self.batch_size = batch_size
        self.cache = cache
        self.bgr = bgr

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Learn the task. `groups` has the patient, part or video of each image."""
        settings = Settings.of(self.method, template=self.template, seed=self.seed)
        data, classes = _labelled(self._images(X), y, groups)
        if self.method == "diki" and data.descriptions:
            raise UsageError(
                "The method diki needs the classes' names. Give y as text, or use ridge."
            )
        encoder = self._encoder()
        self._record = BackboneRecord.of(encoder.backbone.checkpoint)
        return self._keep(learn_task(Pictures(encoder), data, None, settings), classes)

    def partial_fit(self, X: Any, y: Any, classes: Any = None, groups: Any = None) -> Self:
        """Teach more, like `Bank.update`. Classes may come at any time; `classes` is optional."""
        named = [] if classes is None else [classes]
        if not hasattr(self, "classes_"):
            return self.fit(X, y, groups)._keep(self._fitted, self.classes_, *named)
        if not self._fitted.examples.features.parts:
            raise UsageError("The method diki cannot be taught more. Use ridge or diki-plus.")
        (data, new), encoder = _labelled(self._images(X), y, groups), self._fitted_encoder()
        update = Update(Pictures(encoder), data, descriptions=data.descriptions)
        fitted = fit_task(update.applied(self._fitted.examples).examples, encoder.backbone)
        return self._keep(fitted, self.classes_, new, *named)

    def predict_proba(self, X: Any) -> np.ndarray:
        """Give a column of probabilities for each of `classes_`. A class with no image gets 0."""
        encoder, task = self._fitted_encoder(), self._fitted.task
        if len(self.classes_) == 1:
            raise UsageError(
                "This classifier knows one class, which it would give to every image. Teach it "
                "another, or use a Bank, whose task of one class rejects what is unlike it."
            )
        question = Question(encoder.backbone, {"task": task}, named=True)
        found = probabilities_of(encoder, question, self._images(X)).astype(np.float64)
        columns = [task.classes.positions.get(label_key(_name(each)), -1) for each in self.classes_]
        padded = np.pad(found / found.sum(1, keepdims=True), ((0, 0), (0, 1)))
        return padded[:, columns]

    def predict(self, X: Any) -> np.ndarray:
        best = self.predict_proba(X).argmax(1)
        return np.asarray(self.classes_[best])

    def _keep(self, fitted: Fitted, *classes: Any) -> Self:
        merged = unique_labels(*classes)
        if len({label_key(str(each)) for each in merged}) < len(merged):
            raise UsageError(
                f"Some of the classes {listed([str(each) for each in merged])} differ only in "
                "case or spaces, and would be learned as one. Rename them."
            )
        self.classes_: np.ndarray = merged
        self._fitted = fitted
        return self

    def _images(self, X: Any) -> list[ImageSource]:
        return list(map(from_bgr, _images(X))) if self.bgr else _images(X)

    def _encoder(self) -> Encoder:
        backbone = _load(os.fspath(self.backbone), self.device, self.precision, self.batch_size)
        return Encoder(backbone, FeatureCache(self.cache, backbone) if self.cache else None)

    def _fitted_encoder(self) -> Encoder:
        check_is_fitted(self)
        encoder = self._encoder()
        if BackboneRecord.of(encoder.backbone.checkpoint) != self._record:
            raise UsageError(
                f"This classifier was learned on the backbone {self._record.id}, and "
                f"{self.backbone} now has other weights. Fit it again."
            )
        return encoder


@lru_cache(maxsize=1)  # the folds of a cross-validation share it
def _load(name: str, device: str | None, precision: str | None, batch_size: int | None) -> Backbone:
    return Backbone.load(name, Hardware.choose(device, precision, batch_size))


def _images(X: Any) -> list[ImageSource]:
    """List the images in X, which is a sequence or a table of one column."""
    if isinstance(X, str | bytes | os.PathLike):
        raise UsageError("X is a sequence with an image for each label. Put this one in a list.")
    if getattr(X, "ndim", 1) == 2:
        if X.shape[1] != 1:
            raise UsageError(f"X has {X.shape[1]} columns. Give only the one with the images.")
        return list(np.asarray(X)[:, 0])
    return list(X)


def _labelled(images: list[ImageSource], y: Any, groups: Any) -> tuple[LabelledSet, np.ndarray]:
    """Make a labelled set. Numbers get no prompt, since `cross_val_predict` renumbers classes."""
    labels = column_or_1d(y, warn=True)
    check_classification_targets(labels)
    if len(images) != len(labels) or not images:
        raise UsageError(
            f"X has {len(images)} images and y has {len(labels)} labels. Give one each."
        )
    given = [] if groups is None else list(map(as_seen, column_or_1d(groups)))
    if given and len(given) != len(images):
        raise UsageError(f"X has {len(images)} images and {len(given)} groups. Give one each.")
    data = LabelledSet.of("X", images, [[_name(label)] for label in labels], groups=given)
    if not isinstance(labels[0], str):
        data = replace(data, descriptions=dict.fromkeys(data.classes, ""))
    return data, unique_labels(labels)


def _name(label: Any) -> str:
    """Name a label's class. To scikit-learn, 1, 1.0 and True are one class."""
    return str(label) if isinstance(label, str) else str(int(label))
