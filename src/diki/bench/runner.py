"""One method through one protocol: learn each task in turn, and test on all after each."""

import json
import logging
import shutil
import time
from collections import ChainMap
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save

from diki import parallel
from diki.backbone.hardware import Hardware
from diki.backbone.model import Backbone
from diki.bench.cache import Cache, RememberingBackbone, code_key, key_of, set_key
from diki.bench.datasets.tasks import data_root, load_tasks
from diki.bench.images import Images
from diki.bench.machine import describe_machine, peak_memory_mb
from diki.bench.methods.base import Candidates, Method, Setup, TrainingTask
from diki.bench.metrics import summarise
from diki.bench.protocol import Protocol
from diki.bench.registry import Choice
from diki.data.labels import DEFAULT_TEMPLATE, distinct_labels
from diki.errors import DikiError, UsageError
from diki.reporting import Progress, silent
from diki.store.atomic import write_whole

logger = logging.getLogger("diki")


@dataclass
class Reached:
    """How far a run has got."""

    identity: str
    matrix: list[list[float | None]] = field(default_factory=list)
    seconds: float = 0.0
    reused_seconds: float = 0.0
    peak_memory_mb: int | None = None
    paid: list[str] = field(default_factory=list)


class Bench:
    """A protocol's data and backbone, ready for any number of runs."""

    def __init__(
        self,
        protocol: Protocol,
        root: Path,
        out: Path,
        hardware: Hardware,
        *,
        backbone: str | None = None,
        validate: bool = False,
        progress: Progress = silent,
    ):
        """With `validate`, runs are scored on validation images and never see the test images."""
        self.protocol = protocol
        self.root = data_root(protocol, root)
        self.out = out
        self.tasks = load_tasks(protocol, root, validate=validate)
        self.name = f"{protocol.name}-val" if validate else protocol.name
        self.backbone = RememberingBackbone(Backbone.load(backbone or protocol.backbone, hardware))
        self.progress = progress
        self.results: dict[Path, dict[str, Any]] = {}  # of the runs that it was asked for
        parts = [part for task in self.tasks for part in (task.train, task.val, task.test) if part]
        self._splits = key_of([set_key(part) for part in parts])

    def run(
        self,
        choice: Choice,
        seed: int = 0,
        *,
        stop_after: int | None = None,
        folder: Path | None = None,
    ) -> dict[str, Any]:
        """The run's result, also written as JSON. A run that was stopped goes on where it was."""
        file = (folder or self.out / self.name) / choice.label / f"seed-{seed}.json"
        method = self.method(choice, seed)
        settings = self._settings(method, seed, stop_after)
        identity = key_of(choice.name, settings)
        code = method.setup.cache.code
        if file.exists() and (finished := _finished(file, identity, code)):
            self.results[file] = finished
            return finished
        work = file.with_name(f".seed-{seed}")
        reached = self._resume(method, work, key_of(identity, code))
        with self.backbone.hardware.explaining_memory():
            self._go_on(method, reached, work, stop_after or len(self.tasks))
        result: dict[str, Any] = {
            "protocol": self.name,
            "about": self.protocol.about,
            "method": choice.name,
            "variant": choice.variant,
            "backbone": self.backbone.checkpoint.name,
            "tasks": [task.name for task in self.tasks],
            "matrix": reached.matrix,
            **summarise(reached.matrix),
            **method.measurements(),
            "seconds": round(reached.seconds + reached.reused_seconds, 1),
            "reused_seconds": round(reached.reused_seconds, 1),
            "peak_memory_mb": reached.peak_memory_mb,
            "trainable_parameters": method.trainable_parameters(),
            "outside_data": method.outside_data,
            "settings": settings,
            "hardware": describe_machine(self.backbone.hardware),
            "identity": identity,
            "code": code,
        }
        write_json(file, result)
        self.results[file] = result
        parallel.once(lambda: shutil.rmtree(work, ignore_errors=True))
        return result

    def method(self, choice: Choice, seed: int) -> Method:
        torch.manual_seed(seed)  # for methods from elsewhere; ours carry their own generators
        return choice.kind(self.setup(seed, choice.kind), choice.options(self.protocol))

    def setup(self, seed: int, kind: type[Method] | None = None) -> Setup:
        cache = Cache(self.out / ".cache", self.backbone, code_key(kind))
        return Setup(self.backbone, cache, self.root, seed, self.progress)

    def training_task(self, index: int, method: Method) -> TrainingTask:
        task = self.tasks[index]
        images = method.setup.images(task.train)
        return TrainingTask(task.name, task.template, task.train, task.val, images)

    def _go_on(self, method: Method, reached: Reached, work: Path, stop: int) -> None:
        cache = method.setup.cache
        cache.paid, cache.borrowed_seconds = set(reached.paid), reached.reused_seconds
        tests = [method.setup.images(task.test) for task in self.tasks]
        for stage in range(len(reached.matrix), stop):
            started = time.perf_counter()
            self.progress("Tasks", stage, stop)
            torch.manual_seed(method.setup.seed + stage)
            task = self.training_task(stage, method)
            method.learn(task)
            method.taught.append(task)
            row = [self._test(method, images, stage, tested) for tested, images in enumerate(tests)]
            reached.matrix.append(row)
            reached.seconds += time.perf_counter() - started
            reached.reused_seconds, reached.paid = cache.borrowed_seconds, sorted(cache.paid)
            peak = peak_memory_mb(self.backbone.hardware)
            reached.peak_memory_mb = peak and max(peak, reached.peak_memory_mb or 0)
            _save(work, reached, method.state if stage + 1 < stop else None)

    def _test(self, method: Method, images: Images, stage: int, tested: int) -> float | None:
        """The accuracy on that task, in percent."""
        task, kind = self.tasks[tested], self.protocol.candidates
        if kind == "seen" and tested > stage:
            return None
        if kind == "own":
            candidates = Candidates(task.test.classes, task.template, task.train.descriptions)
        else:
            pool = self.tasks if kind == "all" else self.tasks[: stage + 1]
            labels = distinct_labels(name for each in pool for name in each.test.classes)
            words = ChainMap(*(dict(each.train.descriptions) for each in pool))
            candidates = Candidates(labels, self.protocol.template or DEFAULT_TEMPLATE, words)
        with torch.no_grad():
            scores = method.scores(images, candidates)
        if scores.shape != (len(images), len(candidates.labels)):
            raise DikiError(
                f"{type(method).__name__}.scores gave the shape {tuple(scores.shape)}, not "
                f"{(len(images), len(candidates.labels))}: a row an image, a column a candidate."
            )
        truths = candidates.positions(task.test.classes)[list(task.test.targets)]
        return 100 * int((scores.argmax(1).cpu() == truths).sum()) / len(truths)

    def _resume(self, method: Method, work: Path, identity: str) -> Reached:
        file = work / "checkpoint.json"
        reached = Reached(**json.loads(file.read_bytes())) if file.exists() else None
        state = work / f"state-{len(reached.matrix)}.safetensors" if reached else None
        if not reached or not state or reached.identity != identity or not state.exists():
            return Reached(identity)
        method.state = {name: tensor.clone() for name, tensor in load_file(state).items()}
        method.taught = [self.training_task(stage, method) for stage in range(len(reached.matrix))]
        return reached

    def _settings(self, method: Method, seed: int, stop_after: int | None) -> dict[str, Any]:
        differences = {task.name: task.differences for task in self.tasks if task.differences}
        settings = {
            "seed": seed,
            "splits": self._splits,
            "splits_differ": differences,
            "templates": {task.name: task.template for task in self.tasks},
            "candidates": self.protocol.candidates,
            "stop_after": stop_after,
            "weights": self.backbone.checkpoint.fingerprint,
            "precision": self.backbone.hardware.precision,
            "options": asdict(method.options),
        }
        return dict(json.loads(json.dumps(settings)))  # as a stored run reads back


def write_json(file: Path, content: Mapping[str, Any]) -> None:
    parallel.once(lambda: write_whole(file, json.dumps(content, indent=1).encode() + b"\n"))


def _finished(file: Path, identity: str, code: str) -> dict[str, Any] | None:
    result = json.loads(file.read_bytes())
    if result.get("identity") != identity:
        raise UsageError(
            f"{file} holds a run with other data or settings. Delete it, or give another --out."
        )
    if result.get("code") != code:
        logger.warning("%s is the result of other code, so the run is made again.", file)
        return None
    return dict(result)


def _save(work: Path, reached: Reached, state: Mapping[str, torch.Tensor] | None) -> None:
    """The state first, then the checkpoint that points to it: a kill leaves a matching pair."""

    def write() -> None:
        if state is not None:
            stage = len(reached.matrix)
            tensors = {name: t.detach().cpu().contiguous().clone() for name, t in state.items()}
            write_whole(work / f"state-{stage}.safetensors", save(tensors))
            write_whole(work / "checkpoint.json", json.dumps(asdict(reached)).encode())
            (work / f"state-{stage - 1}.safetensors").unlink(missing_ok=True)

    parallel.once(write)
