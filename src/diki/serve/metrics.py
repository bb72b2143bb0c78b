"""The counts that `predict` ends with, for Prometheus."""

from collections import Counter as Counts
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, generate_latest

from diki.review.drift import Tally

_UNKNOWN, _GIVEN = "(unknown)", "(given)"


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        by_task: dict[str, Any] = {"labelnames": ["task"], "registry": registry}
        self._images = Counter("diki_images", "Images that were answered.", **by_task)
        self._unusual = Counter("diki_unusual_images", "Those with novelty above 1.", **by_task)
        self._share = Gauge("diki_unusual_share", "Their share, since the start.", **by_task)
        self._expected = Gauge("diki_expected_unusual_share", "Their usual share.", **by_task)
        about = f"Answers. {_UNKNOWN} is unfamiliar, and {_GIVEN} among a request's own labels."
        self._labels = Counter("diki_labels", about, ["task", "label"], registry=registry)
        self._unreadable = Counter("diki_unreadable_images", "Bad uploads.", registry=registry)
        self._all_images, self._all_unusual = Counts[str](), Counts[str]()

    def add(self, tally: Tally, gave_labels: bool) -> None:
        """Count some answers. A client's own labels are unbounded, and not for others to see."""
        self._unreadable.inc(tally.unreadable)
        for name, images in tally.images.items():
            task = name or ""
            self._images.labels(task).inc(images)
            self._labels.labels(task, _UNKNOWN).inc(tally.unknown[name])
            for label, count in tally.labels[name].items():
                self._labels.labels(task, _GIVEN if gave_labels else label).inc(count)
            if (expected := tally.expected_share(name)) is not None:
                self._all_images[task] += images
                self._all_unusual[task] += tally.unusual[name]
                self._unusual.labels(task).inc(tally.unusual[name])
                self._share.labels(task).set(self._all_unusual[task] / self._all_images[task])
                self._expected.labels(task).set(expected)

    def text(self) -> bytes:
        return generate_latest(self._registry)
