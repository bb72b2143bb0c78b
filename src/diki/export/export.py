"""Trace a task, check that the result answers as the bank does, and only then write it."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime
import torch
from PIL import Image
from torch import Tensor

from diki.backbone.encoder import ADAPTED, Adaptation, Encoder, Features
from diki.backbone.frames import PatchReader
from diki.backbone.hardware import Hardware
from diki.backbone.model import Backbone
from diki.data.images import MAX_SIDE, Preprocessing, decode, read_picture
from diki.data.labelled import LabelledSet
from diki.errors import DikiError
from diki.export.copy import report_on
from diki.export.graph import INPUT, PATCHES, outputs_of, parts_of, traced
from diki.model.acceptance import Promise
from diki.model.answers import answer
from diki.model.question import Question
from diki.reporting import Progress, Warnings
from diki.results import ExportReport
from diki.review.evaluate import Verdict, answered, as_counted, judge
from diki.store.atomic import write_whole
from diki.store.task_file import StoredTask

_LEAST_COSINE = {False: 0.9999, True: 0.98}  # without int8, and with it
_PROBE_SIZES = [(640, 480), (131, 97), (224, 224)]


def export(
    encoder: Encoder,
    question: Question,
    file: Path,
    stored: Callable[[str], StoredTask],
    *,
    int8: bool,
    promise: Promise,
    data: LabelledSet | None,
    skip_unreadable: bool,
    progress: Progress,
) -> ExportReport:
    """Export the one task in `question`. The bank judges `data` first, since that can fail."""
    ((name, task),) = question.tasks.items()
    thresholds, said = promise.thresholds(name, task) if promise else None, Warnings()
    if thresholds and thresholds.warning:
        if not thresholds.accept_any:
            raise DikiError(f"{thresholds.warning} Nothing was written.")
        said.add(thresholds.warning)
    report = replace(report_on(name, task, file), int8=int8)
    if data is not None:
        judged = judge(
            encoder, question, data, stored, skip_unreadable=skip_unreadable, progress=progress
        )
    progress("Exporting", 0, 2)
    model = traced(task, encoder.backbone, thresholds, int8=int8)
    progress("Exporting", 1, 2)
    exported = Exported(model.SerializeToString(), question)
    exported.check_itself(_LEAST_COSINE[int8])
    progress("Exporting", 2, 2)
    if data is not None:
        labels = exported.labels(data, judged.verdicts, progress)
        pairs = list(zip(labels, judged.verdicts, strict=True))
        new = [pair for at, pair in enumerate(pairs) if at not in judged.taught]
        taught = f"The accuracies leave out training images: {len(judged.taught)} of {len(pairs)}."
        report = replace(
            report,
            images=len(pairs),
            agreement=fmean(label == verdict.label for label, verdict in pairs),
            accuracy=fmean(label == verdict.truth for label, verdict in new) if new else None,
            bank_accuracy=fmean(each.is_right for _, each in new) if new else None,
            warnings=judged.warnings + [taught] * bool(judged.taught),
        )

    del model.graph.output[len(outputs_of(task, thresholds)) :]
    metadata = {
        "classes": task.classes.names,
        "multi_label": task.classes.multi_label,
        "levels": task.preprocessing.levels,
        "task": name,
        "version": task.version,
        "good": task.good_name if task.inspection else None,
        **asdict(promise),
    }
    onnx.helper.set_model_props(model, {key: json.dumps(value) for key, value in metadata.items()})
    write_whole(file, model.SerializeToString())
    # ONNX Runtime's JavaScript packages cannot read a model's metadata.
    write_whole(file.with_name(f"{file.name}.json"), json.dumps(metadata, indent=2).encode())
    return replace(report, size=file.stat().st_size, warnings=said.adding(report.warnings))


class Outputs(NamedTuple):
    """The export's outputs for one image. They can stand in for an encoded batch."""

    probabilities: Tensor
    familiar: bool
    novelty: float
    frozen: Features
    frame: Tensor | None  # its patches

    def under(self, preprocessing: Preprocessing) -> "Outputs":
        return self

    def adapted(self, requests: Sequence[Adaptation]) -> Tensor:
        return self.frozen.parts[ADAPTED]

    def patches(self, row: int, reader: PatchReader, view: Preprocessing) -> Tensor:
        assert self.frame is not None
        return self.frame


class Exported:
    """A traced task, run by ONNX Runtime."""

    def __init__(self, content: bytes, question: Question):
        self._question = question
        (self._task,) = question.tasks.values()
        self._session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])

    def check_itself(self, least_cosine: float) -> None:
        """Check the export in two steps, so that even images unknown to the task test it all.

        The export's features must be near the bank's. From those very features, the bank must
        give the export's answers.
        """
        backbone = self._question.backbone
        exact = Backbone(backbone.checkpoint, Hardware.choose("cpu", "fp32"), backbone.small)
        encoder, branch = Encoder(exact, more=self._task.parts), self._task.branch
        for picture in _probes():
            found = self._run(picture)
            pixels = torch.from_numpy(self._task.preprocessing.scaled(picture))[None]
            features = encoder.features(pixels, branch)
            pairs = {
                it.name: (features.parts[it], found.frozen.parts[it]) for it in self._task.parts
            }
            if (inspection := self._task.inspection) and found.frame is not None:
                frame = decode(picture, self._task.views[-1])
                pairs["frame"] = encoder.patches(frame, inspection.patches.reader), found.frame
            for name, (bank, file) in pairs.items():
                cosine = float(torch.cosine_similarity(bank.flatten().float(), file.flatten(), 0))
                if not cosine >= least_cosine:
                    raise _mismatch(f"its {name} has a cosine of {cosine:.4f} to the bank's")
            (expected,) = answer(self._question, found.under, found.patches)
            ours = [*found.probabilities, found.familiar, found.novelty]
            theirs = [*expected.probabilities, expected.familiar, expected.novelty]
            if not np.allclose(
                np.array(ours, float), np.array(theirs, float), rtol=1e-3, atol=1e-4
            ):
                raise _mismatch("it gives other answers from the same features")

    def labels(self, data: LabelledSet, verdicts: list[Verdict], progress: Progress) -> list[str]:
        """Label each image that the bank gave a verdict on, in the same words as the bank."""
        classes, labels = self._task.classes, []
        for verdict in verdicts:
            # Decode at full size, as a caller would. The bank reduces a large JPEG as it decodes.
            source, scaler = data.images[verdict.row], self._task.preprocessing.scaler()
            found = self._run(read_picture(source, at_least=MAX_SIDE, scaler=scaler))
            label, _ = answered(found.probabilities, found.familiar, classes.names, classes)
            labels.append(as_counted(label, verdict.truth, self._task.good_name))
            progress("Running the export", len(labels), len(verdicts))
        return labels

    def _run(self, picture: Image.Image) -> Outputs:
        names = [each.name for each in self._session.get_outputs()]
        values = map(torch.tensor, self._session.run(None, {INPUT: np.asarray(picture)}))
        found = dict(zip(names, values, strict=True))
        features = Features({part: found[part.name] for part in parts_of(self._task)})
        answers = found["probabilities"], bool(found["familiar"]), float(found["novelty"])
        return Outputs(*answers, features, found.get(PATCHES))


def _probes() -> Iterator[Image.Image]:
    """Draw test pictures of coloured patches, to be scaled down, up and not at all."""
    generator = np.random.default_rng(0)
    for size in _PROBE_SIZES:
        colours = generator.integers(256, size=(5, 7, 3), dtype=np.uint8)
        yield Image.fromarray(colours).resize(size, Image.Resampling.NEAREST)


def _mismatch(how: str) -> DikiError:
    return DikiError(
        f"The export is unlike the bank, so nothing was written: {how}. Leave --int8 out if you "
        "gave it, or else upgrade onnxruntime and onnxscript."
    )
