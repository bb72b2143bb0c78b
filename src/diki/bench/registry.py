"""Methods by name. Each is imported only when it is chosen."""

import importlib
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from diki.bench.methods.base import Method
from diki.bench.protocol import Protocol
from diki.bench.records import filled
from diki.errors import UsageError

METHODS = {
    "zero-shot": "frozen.zero_shot:ZeroShot",
    "finetune": "finetune.plain:FineTuning",
    "upper-bound": "finetune.upper_bound:UpperBound",
    "linear-probe": "frozen.linear_probe:LinearProbe",
    "rail": "frozen.rail:Rail",
    "lwf": "finetune.lwf:Lwf",
    "icarl": "finetune.icarl:Icarl",
    "lwf-vr": "finetune.lwf_vr:LwfVr",
    "wise-ft": "finetune.wise_ft:WiseFt",
    "zscl": "finetune.zscl:Zscl",
    "zscl-star": "finetune.zscl:ZsclStar",
    "l2p": "prompts.l2p:L2p",
    "dualprompt": "prompts.dualprompt:DualPrompt",
    "s-prompts": "prompts.s_prompts:SPrompts",
    "diki": "bank.diki:Diki",
    "diki-auto": "bank.diki:DikiAuto",
    "diki-plus": "bank.diki_plus:DikiPlus",
    "ridge": "bank.diki_plus:Ridge",
    "prefix": "prompts.prefix:Prefix",
    "coda": "prompts.coda:Coda",
    "cil-l2p": "cil.l2p:CilL2p",
    "cil-dualprompt": "cil.dualprompt:CilDualPrompt",
    "cil-coda": "cil.coda:CilCoda",
}


@dataclass(frozen=True)
class Choice:
    """A method, and what sets this run of it apart from the protocol's."""

    name: str
    kind: type[Method]
    variant: str | None = None
    changes: Mapping[str, Any] = field(default_factory=dict)

    @property
    def label(self) -> str:
        return f"{self.name}-{self.variant}" if self.variant else self.name

    def options(self, protocol: Protocol) -> Any:
        """The protocol's table for the family, then its table for the method, then the changes."""
        values: dict[str, Any] = {}
        for table in (self.kind.family, self.name):
            values |= protocol.settings.get(table, {})
        return filled(self.kind.Options, values | dict(self.changes), f"The method {self.name}")


def choose(
    method: str, variant: str | None = None, changes: Mapping[str, Any] | None = None
) -> Choice:
    """`method` is one of `METHODS`, one of them with `-VARIANT`, or `module:Class`."""
    if ":" in method:
        kind = _import(method)
        name = kind.__name__.lower()
        if name in METHODS:
            raise UsageError(f"{name!r} is the name of a built-in method. Rename your class.")
    else:
        fitting = [name for name in METHODS if method == name or method.startswith(f"{name}-")]
        if not fitting:
            raise UsageError(
                f"There is no method {method!r}. Give module:Class, or one of: "
                f"{', '.join(METHODS)}."
            )
        name = max(fitting, key=len)
        kind = built_in(name)
        variant = method[len(name) + 1 :] or variant
    if variant is not None and variant not in kind.variants:
        known = ", ".join(kind.variants) or "none"
        raise UsageError(f"{name} has no variant {variant!r}. Its variants: {known}.")
    changes = changes or {}
    marks = [variant, *(f"{key}={value}" for key, value in changes.items())]
    marked = re.sub(r"[^\w.=+-]", "_", "-".join(mark for mark in marks if mark))[:100]
    return Choice(name, kind, marked or None, {**kind.variants.get(variant or "", {}), **changes})


def built_in(name: str) -> type[Method]:
    return _import(f"diki.bench.methods.{METHODS[name]}")


def _import(path: str) -> type[Method]:
    module, _, name = path.partition(":")
    if not module.startswith("diki.") and str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))  # as `python -m` would find it
    try:
        kind = getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError, ValueError) as error:
        raise UsageError(f"Cannot import {path} ({error}). Write it as module:Class.") from error
    if not (isinstance(kind, type) and issubclass(kind, Method)):
        raise UsageError(f"{path} is not a method. Derive it from diki.bench.Method.")
    return kind
