"""Settings from TOML or the command line, checked against the dataclass that they fill."""

import dataclasses
import types
from collections.abc import Mapping
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from diki.errors import UsageError

T = TypeVar("T")


def filled(kind: type[T], values: Mapping[str, Any], where: str) -> T:
    hints = get_type_hints(kind)
    names = [field.name for field in dataclasses.fields(kind)]  # type: ignore[arg-type]
    for name, value in values.items():
        if name not in names:
            raise UsageError(f"{where} has no setting {name!r}. It takes: {', '.join(names)}.")
        if not _fits(value, hints[name]):
            wanted = getattr(hints[name], "__name__", None) or hints[name]
            wanted = get_args(hints[name]) if wanted == "Literal" else wanted
            raise UsageError(f"{where}: {name} must be {wanted}, not {value!r}.")
    try:
        return kind(**values)
    except TypeError as error:
        raise UsageError(f"{where} is incomplete ({error}). Add that setting.") from error


def _fits(value: Any, hint: Any) -> bool:
    origin = get_origin(hint)
    if origin in (Union, types.UnionType):
        return any(_fits(value, option) for option in get_args(hint))
    if origin is Literal:
        return value in get_args(hint)
    if hint in (int, float):  # counts, rates and weights: none of them is negative
        return type(value) in (int, hint) and value >= 0
    return isinstance(value, origin or hint)
