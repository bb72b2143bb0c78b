"""Two versions of a task on the same images: what changed, and whether that is more than noise."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import fmean
from tempfile import TemporaryDirectory

from diki.backbone.cache import FeatureCache
from diki.backbone.encoder import Encoder
from diki.data.images import path_of
from diki.data.labelled import LabelledSet
from diki.errors import DikiError
from diki.model.question import Question
from diki.results import Comparison, Difference, Evaluation
from diki.review.evaluate import Judged, Verdict, counted, evaluate
from diki.store.task_file import StoredTask

_NOISE = 0.05


def evaluate_against(
    judge: Callable[..., Judged],
    encoder: Encoder,
    question: Question,
    data: LabelledSet,
    stored: Callable[[str], StoredTask],
    earlier: StoredTask,
) -> tuple[Judged, Evaluation, list[Verdict]]:
    """Evaluate as `question` asks, and again with `earlier` in its task's place."""
    name, backbone = earlier.name, encoder.backbone
    then = Question(backbone, question.tasks | {name: earlier.task}, named=question.named)
    with TemporaryDirectory() as folder:  # so that both share each image's pass
        encoder = encoder.cached(FeatureCache(folder, backbone))
        judged = judge(encoder, question, stored=stored)
        before = judge(encoder, then, stored=lambda it: earlier if it == name else stored(it))
    evaluation, verdicts = evaluate(judged, data)
    versions = question.tasks[name].version, earlier.task.version
    found = _compared(evaluation, data, name, versions, verdicts, counted(before))
    return judged, found, verdicts


def _compared(
    evaluation: Evaluation,
    data: LabelledSet,
    task: str,
    versions: tuple[str, str],
    now: Sequence[Verdict],
    before: Sequence[Verdict],
) -> Evaluation:
    (version, against), earlier = versions, {verdict.row: verdict for verdict in before}
    pairs = [(earlier[it.row], it) for it in now if it.row in earlier]
    if not pairs:
        raise DikiError(
            f"No image of {data.source} counts for both {version} and {against}. Give images of "
            "classes that both have, and that neither was taught."
        )

    def differences(gain: int) -> list[Difference]:
        return [
            Difference(path_of(data.images[new.row]), new.truth, old.label, new.label)
            for old, new in pairs
            if new.is_right - old.is_right == gain
        ]

    p_value = _sign_test(pairs)
    comparison = Comparison(
        task=task,
        version=version,
        against=against,
        images=len(pairs),
        accuracy=fmean(new.is_right for _, new in pairs),
        against_accuracy=fmean(old.is_right for old, _ in pairs),
        mended=differences(1),
        broken=differences(-1),
        p_value=p_value,
        significant=p_value < _NOISE,
    )
    warnings = [*evaluation.warnings]
    if others := len({it.row for it in now} | earlier.keys()) - len(pairs):
        warnings.append(
            f"The comparison leaves out {others} images, since one of the two versions has no "
            "class of that name, or was taught them."
        )
    return replace(evaluation, comparison=comparison, warnings=warnings)


def _sign_test(pairs: Sequence[tuple[Verdict, Verdict]]) -> float:
    """McNemar's exact test, two-sided. A group counts once, for the better version on it."""
    from scipy.stats import binomtest

    gains = Counter[int]()
    for old, new in pairs:
        gains[new.group] += new.is_right - old.is_right
    changed = [gain > 0 for gain in gains.values() if gain]
    return float(binomtest(sum(changed), len(changed)).pvalue) if changed else 1.0
