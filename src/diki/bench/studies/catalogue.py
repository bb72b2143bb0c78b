"""What each study runs, and the finding that it tests."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from diki.errors import UsageError


@dataclass(frozen=True)
class Arm:
    label: str
    method: str
    changes: Mapping[str, Any] = field(default_factory=dict)
    series: str = ""  # arms of one series are joined by a line in the figure


@dataclass(frozen=True)
class Study:
    varies: str
    finding: str
    arms: list[Arm]
    metrics: tuple[str, ...] = ("transfer", "last")
    protocol: str = "mtil"
    stop_after: int | None = None
    validate: bool = False


_UNGATED = {"gate": 1.0}
_GATE_ALONE = {"lookup": False}

STUDIES = {
    "ablation": Study(
        "the parts of DIKI, then those that diki-plus adds",
        "The residual form lifts Last. A zero start lifts Transfer only in the residual form, and "
        "the gate lifts it further; neither moves Last.",
        [
            Arm("zero-shot", "zero-shot"),
            Arm("prepended prompts", "prefix"),
            Arm("prepended, zero start", "prefix", {"zero_start": True}),
            Arm("residual attention", "diki", _UNGATED | {"value_bound": 1.0}),
            Arm("residual, zero start", "diki", _UNGATED),
            Arm("+ gate, as coded", "diki"),
            Arm("+ gate, bare sigmoid", "diki", {"gate": "bare"}),
            Arm("image branch, calibrated gate", "diki-plus", _GATE_ALONE | {"heads": False}),
            Arm("+ heads (diki-plus)", "diki-plus", _GATE_ALONE),
            Arm("head, no branch (ridge)", "ridge", _GATE_ALONE),
        ],
    ),
    "init": Study(
        "the bound of the uniform start of keys and values",
        "Transfer falls as the bound grows; Last does not move.",
        [Arm("zero values (DIKI)", "diki", _UNGATED)]
        + [
            Arm(f"bound {b:g}", "diki", _UNGATED | {"key_bound": b, "value_bound": b}, "bound")
            for b in (0.01, 0.1, 1.0)
        ],
    ),
    "gate": Study(
        "a fixed gate after one task, and the gate's value by the number of images",
        "No fixed value serves both the learned task and the unseen ones.",
        [Arm(f"fixed at {w:g}", "diki", {"gate": w}, "fixed") for w in (0.0, 0.25, 0.5, 0.75, 1.0)]
        + [Arm("calibrated", "diki")],
        metrics=("learned", "transfer"),
        stop_after=1,
    ),
    "size": Study(
        "the branch's length and depth",
        "A length of 8 and a depth of 8 are enough.",
        [Arm(f"length {n}", "diki", {} if n == 8 else {"length": n}, "length") for n in (2, 8, 32)]
        + [Arm(f"depth {n}", "diki", {} if n == 8 else {"depth": n}, "depth") for n in (2, 8, 12)],
    ),
    "cost": Study(
        "DIKI against ZSCL: parameters, time, memory and outside data",
        "DIKI is about five times faster, with about 1% of the parameters.",
        # Peak memory never falls within a process, so the smaller method goes first.
        [Arm("DIKI", "diki"), Arm("ZSCL", "zscl")],
        metrics=("trainable_parameters", "seconds", "peak_memory_mb", "last"),
    ),
    "cil": Study(
        "prepending against residual attention, in three class-incremental methods",
        "The residual form raises accuracy for all three, and lowers forgetting for the two that "
        "share prompts.",
        [
            Arm(f"{name}, {form}", f"cil-{method}", {"residual": form == "residual"}, name)
            for name, method in (("L2P", "l2p"), ("DualPrompt", "dualprompt"), ("CODA", "coda"))
            for form in ("prepended", "residual")
        ],
        metrics=("last", "forgetting"),
        protocol="cil",
    ),
    "sharing": Study(
        "CODA-Prompt's shared components, beside one set a task",
        "Sharing across such different domains does not help.",
        [Arm("one set a task", "coda", {"shared": False}), Arm("shared", "coda")],
        metrics=("transfer", "avg", "last"),
    ),
    "attention": Study(
        "Grad-CAM on unseen datasets after one task: frozen, prepended prompts and DIKI",
        "Prepended prompts disturb the frozen model's attention, and DIKI keeps it.",
        [],
    ),
    "defaults": Study(
        "changes to diki-plus, scored on validation images",
        "",
        [
            Arm("default", "diki-plus"),
            Arm("sigmoid scores (DPW)", "diki-plus", {"sigmoid": True}),
            Arm("12 blocks", "diki-plus", {"depth": 12}),
            Arm("flips and crops", "diki-plus", {"augment": True}),
        ],
        metrics=("last", "seconds"),
        protocol="mtil-fs",
        validate=True,
    ),
}


def find_study(name: str) -> Study:
    if name not in STUDIES:
        raise UsageError(f"There is no study {name!r}. Use one of: {', '.join(STUDIES)}.")
    return STUDIES[name]
