"""Trace a task, check the result, and only then write it."""

import json
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import onnx

from diki.answer.question import Question
from diki.data.labelled import LabelledSet
from diki.encode.encoder import Encoder
from diki.export.checks import Exported
from diki.export.graph import OUTPUTS, traced
from diki.progress import Progress
from diki.results import ExportReport
from diki.review.evaluation import judge
from diki.store.atomic import write_whole
from diki.store.reading import Whole

_LEAST_COSINE = {False: 0.9999, True: 0.98}  # without int8, and with it


def export(
    encoder: Encoder,
    question: Question,
    file: Path,
    stored: Callable[[str], Whole],
    *,
    int8: bool,
    data: LabelledSet | None,
    skip_unreadable: bool,
    progress: Progress,
) -> ExportReport:
    """`question` names the one task. The bank goes through `data` first, since that can fail."""
    ((name, task),) = question.tasks.items()
    report = ExportReport(name, str(file), 0, int8, list(task.classes.names))
    if data is not None:
        judged = judge(
            encoder, question, data, stored, skip_unreadable=skip_unreadable, progress=progress
        )
    progress("Exporting", 0, 2)
    model = traced(task, encoder.backbone, int8=int8)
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
            bank_accuracy=fmean(each.label == each.truth for _, each in new) if new else None,
            warnings=judged.warnings + [taught] * bool(judged.taught),
        )

    del model.graph.output[len(OUTPUTS) :]
    metadata = {
        "classes": task.classes.names,
        "multi_label": task.classes.multi_label,
        "levels": task.preprocessing.levels,
    }
    onnx.helper.set_model_props(model, {key: json.dumps(value) for key, value in metadata.items()})
    write_whole(file, model.SerializeToString())
    return replace(report, size=file.stat().st_size)
