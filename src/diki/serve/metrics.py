"""The counts that `predict` ends with, for Prometheus."""

from collections import Counter as Counts
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, generate_latest

from diki.results import Summary

_UNKNOWN, _GIVEN = "(unknown)", "(given)"


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        by_task: dict[str, Any] = {"labelnames": ["task"], "registry": registry}
        self._images = Counter("diki_images", "Images that were answered.", **by_task)
        self._unusual = Counter("diki_unusual_images", "Those with novelty above 1.", **by_task)
        self._share = Gauge("diki_unusual_share", "Their share, since the start.", **by_task)
        self._expected = Gauge("diki_expected_unusual_share", "Their usual share.", **by_task)
        self._labels = Counter("diki_labels", "Answers.", ["task", "label"], registry=registry)
        self._unreadable = Counter("diki_unreadable_images", "Bad uploads.", registry=registry)
        self._totals = Counts[tuple[str, str]]()

    def add(self, summary: Summary, gave_labels: bool) -> None:
        """Count some answers. A client's own labels are unbounded, and not for others to see."""
        self._unreadable.inc(summary.unreadable)
        for its in summary.tasks:
            task = its.task or ""
            self._images.labels(task).inc(its.images)
            self._labels.labels(task, _UNKNOWN).inc(its.unknown)
            for label, count in its.labels.items():
                self._labels.labels(task, _GIVEN if gave_labels else label).inc(count)
            if its.expected_share is not None:
                self._totals.update({(task, "all"): its.images, (task, "unusual"): its.unusual})
                self._unusual.labels(task).inc(its.unusual)
                self._share.labels(task).set(
                    self._totals[task, "unusual"] / self._totals[task, "all"]
                )
                self._expected.labels(task).set(its.expected_share)

    def text(self) -> bytes:
        return generate_latest(self._registry)
