"""The page of `diki evaluate --report`."""

from collections import Counter
from collections.abc import Sequence

from diki.data.images import path_of, read_picture
from diki.data.labelled import LabelledSet
from diki.pages.html import inline_picture, render
from diki.results import Evaluation
from diki.review.evaluation import Verdict

_MISTAKES = 24
_THUMBNAIL = 160
_MATRIX_CLASSES = 40  # beyond this, the matrix shows the classes with the most mistakes


def evaluation_page(
    evaluation: Evaluation, verdicts: Sequence[Verdict], data: LabelledSet, task: str | None
) -> bytes:
    wrong = sorted((v for v in verdicts if v.label != v.truth), key=lambda v: -v.score)
    mistakes = []
    for verdict in wrong[:_MISTAKES]:
        source = data.images[verdict.row]
        picture = read_picture(source, at_least=_THUMBNAIL)
        picture.thumbnail((_THUMBNAIL * 2, _THUMBNAIL * 2))
        mistakes.append(
            (verdict, path_of(source) or f"image {verdict.row}", inline_picture(picture))
        )

    results = evaluation.per_class
    worst = sorted(results, key=lambda name: results[name].accuracy)[:_MATRIX_CLASSES]
    rows = [name for name in results if name in worst]
    others = Counter(v.label for v in wrong if v.truth in rows and v.label not in rows)
    columns = rows + [name for name, _ in others.most_common(_MATRIX_CLASSES)]
    return render(
        "evaluation.html",
        evaluation=evaluation,
        source=data.source,
        task=task,
        rows=rows,
        columns=columns,
        mistakes=mistakes,
        wrong=len(wrong),
    )
