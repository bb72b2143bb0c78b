"""What each study runs, and the finding that it tests."""

from diki.bench.studies import main_table
from diki.bench.studies.attention import AttentionStudy
from diki.bench.studies.base import Arm, Study
from diki.bench.studies.gate import GateStudy
from diki.bench.studies.interference import InterferenceStudy
from diki.errors import UsageError

_UNGATED = {"gate": 1.0}
_GATE_ALONE = {"lookup": False}

_STUDIES = [
    main_table.MainTable(
        "main",
        "every method of the paper's main table, beside the published figures",
        "DIKI is ahead of ZSCL in Transfer, Avg and Last, with about 1% of its parameters.",
        main_table.ARMS,
        metrics=("transfer", "avg", "last", "trainable_parameters"),
    ),
    InterferenceStudy(
        "interference",
        "prepended prompts against residual attention, at equal accuracy on the learned task",
        "Residual attention from a zero start keeps more of the zero-shot ability.",
        metrics=("learned", "transfer", "training_loss"),
        protocol="interference",
    ),
    Study(
        "ablation",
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
            Arm("head, no branch (ridge)", "ridge", _GATE_ALONE),
            Arm("+ adapters (diki-plus)", "diki-plus", _GATE_ALONE),
        ],
    ),
    Study(
        "init",
        "the bound of the uniform start of keys and values",
        "Transfer falls as the bound grows; Last does not move.",
        [Arm("zero values (DIKI)", "diki", _UNGATED)]
        + [
            Arm(f"bound {b:g}", "diki", _UNGATED | {"key_bound": b, "value_bound": b}, "bound")
            for b in (0.01, 0.1, 1.0)
        ],
    ),
    GateStudy(
        "gate",
        "a fixed gate after one task, and the gate's value by the number of images",
        "No fixed value serves both the learned task and the unseen ones.",
        [Arm(f"fixed at {w:g}", "diki", {"gate": w}, "fixed") for w in (0.0, 0.25, 0.5, 0.75, 1.0)]
        + [Arm("calibrated", "diki")],
        metrics=("learned", "transfer"),
        stop_after=1,
    ),
    Study(
        "size",
        "the branch's length and depth",
        "A length of 8 and a depth of 8 are enough.",
        [Arm(f"length {n}", "diki", {} if n == 8 else {"length": n}, "length") for n in (2, 8, 32)]
        + [Arm(f"depth {n}", "diki", {} if n == 8 else {"depth": n}, "depth") for n in (2, 8, 12)],
    ),
    Study(
        "cost",
        "DIKI against ZSCL: parameters, time, memory and outside data",
        "DIKI is about five times faster, with about 1% of the parameters.",
        # Peak memory never falls within a process, so the smaller method goes first.
        [Arm("DIKI", "diki"), Arm("ZSCL", "zscl")],
        metrics=("trainable_parameters", "seconds", "peak_memory_mb", "last"),
    ),
    Study(
        "cil",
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
    Study(
        "sharing",
        "CODA-Prompt's shared components, beside one set a task",
        "Sharing across such different domains does not help.",
        [Arm("one set a task", "coda", {"shared": False}), Arm("shared", "coda")],
        metrics=("transfer", "avg", "last"),
    ),
    AttentionStudy(
        "attention",
        "Grad-CAM on unseen datasets after one task: frozen, prepended prompts and DIKI",
        "Prepended prompts disturb the frozen model's attention, and DIKI keeps it.",
        [Arm("prepended prompts", "prefix"), Arm("DIKI", "diki")],
        metrics=("map_correlation", "transfer"),
    ),
    Study(
        "defaults",
        "changes to diki-plus, scored on validation images",
        "",
        [
            Arm("default", "diki-plus"),
            Arm("no branch", "ridge"),
            Arm("5 epochs", "diki-plus", {"epochs": 5}),
            Arm("154 pixels", "diki-plus", {"size": 154}),
        ],
        metrics=("last", "seconds"),
        protocol="mtil-fs",
        validate=True,
    ),
]
STUDIES = {study.name: study for study in _STUDIES}


def find_study(name: str) -> Study:
    if name not in STUDIES:
        raise UsageError(f"There is no study {name!r}. Use one of: {', '.join(STUDIES)}.")
    return STUDIES[name]
