"""The page of `diki evaluate --report`."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from pathlib import Path

from diki.data.images import path_of, read_picture
from diki.data.labelled import LabelledSet
from diki.data.origins import Origin
from diki.data.preprocessing import Preprocessing
from diki.pages.html import inline_picture, render
from diki.results import Evaluation
from diki.review.evaluation import Verdict

_MISTAKES = 24
_THUMBNAIL = 160
_MATRIX_CLASSES = 40  # beyond this, the matrix shows the classes with the most mistakes


def evaluation_page(
    evaluation: Evaluation,
    verdicts: Sequence[Verdict],
    data: LabelledSet,
    task: str | None,
    view: Preprocessing,
) -> bytes:
    """The page is for sharing, so it names each image from the labelled set on."""
    wrong = sorted((v for v in verdicts if v.label != v.truth), key=lambda v: -v.score)
    mistakes = []
    for verdict in wrong[:_MISTAKES]:
        source = data.images[verdict.row]
        picture = read_picture(source, at_least=_THUMBNAIL, scaler=view.scaler())
        picture.thumbnail((_THUMBNAIL * 2, _THUMBNAIL * 2))
        path = path_of(source)
        name = (
            Origin.of(path, data.folder, [verdict.truth]).name if path else f"image {verdict.row}"
        )
        mistakes.append((verdict, name, inline_picture(picture)))

    results = evaluation.per_class
    worst = sorted(results, key=lambda name: results[name].accuracy)[:_MATRIX_CLASSES]
    rows = [name for name in results if name in worst]
    others = Counter(v.label for v in wrong if v.truth in rows and v.label not in rows)
    columns = rows + [name for name, _ in others.most_common(_MATRIX_CLASSES)]
    return render(
        "evaluation.html",
        evaluation=replace(evaluation, warnings=_without_folders(evaluation.warnings, data)),
        source=Path(data.source).name,
        task=task,
        rows=rows,
        columns=columns,
        mistakes=mistakes,
        wrong=len(wrong),
    )


def _without_folders(warnings: list[str], data: LabelledSet) -> list[str]:
    """Of a file that a warning names, only the last part of the path stays."""
    paths = map(path_of, data.images if warnings else ())
    folders = {Path(path).parent for path in (data.source, data.folder, *paths) if path}
    above = {str(each) + os.sep for folder in folders for each in (folder, *folder.parents)[:-1]}
    longest_first = sorted(above, key=len, reverse=True)
    return [
        reduce(lambda text, folder: text.replace(folder, ""), longest_first, warning)
        for warning in warnings
    ]
