"""Tables, progress and messages. Users' text is shown as text, never read as markup."""

import codecs
import io
import json
import logging
import os
import re
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain, groupby
from typing import Any, cast

from diki.reporting import Progress

_UNPRINTABLE = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_LOG_SECONDS = 15


def printable(text: str) -> str:
    """Spell out control characters, so that a label cannot steer the terminal."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def percent(share: float) -> str:
    return f"{share:.1%}"


def show_json(value: Any, indent: int | None = 2) -> None:
    print(json.dumps(value, indent=indent), flush=True)


def show_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print aligned columns that are never wrapped or cut, so that they survive a pipe."""
    from rich.cells import cell_len

    lines = [[printable(str(cell)).replace("\n", "\\n") for cell in row] for row in (header, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = (cell + " " * (w - cell_len(cell)) for cell, w in zip(line, widths, strict=True))
        print("  ".join(cells).rstrip(), flush=True)


def show_csv(lines: Iterable[str]) -> None:
    """Print lines of CSV, always in UTF-8."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    for line in lines:
        print(line, flush=True)


def count_off(rows: Iterable[object]) -> None:
    """Go through rows that are written elsewhere, and say now and then how many there have been."""
    shown = time.monotonic()
    for count, _ in enumerate(rows, 1):
        if time.monotonic() - shown >= _LOG_SECONDS:
            shown = time.monotonic()
            print(f"{count:,} images so far", file=sys.stderr, flush=True)


def paths_of(arguments: Sequence[str]) -> Iterator[list[str]]:
    """Give the paths in lists. Those of standard input come as soon as they have been written."""
    for is_input, group in groupby(arguments, key="-".__eq__):
        yield from _lines_as_they_come() if is_input else [list(group)]


def _lines_as_they_come() -> Iterator[list[str]]:
    """Paths come as the disk spells them, so they are read as bytes."""
    stream, rest = cast(io.BufferedReader, sys.stdin.buffer), b""
    for piece in chain(iter(partial(stream.read1, 2**16), b""), [b"\n"]):
        *lines, rest = re.split(rb"[\r\n]", rest + piece)
        yield [os.fsdecode(line.removeprefix(codecs.BOM_UTF8)) for line in lines if line.strip()]


def show_device(device: str) -> None:
    """Name the device, but only on a terminal, so that a script's standard error stays empty."""
    if sys.stderr.isatty():
        print(f"Device: {device}", file=sys.stderr)


def show_error(message: str) -> None:
    print(f"Error: {printable(message)}", file=sys.stderr)


class WarningHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(f"Warning: {printable(record.getMessage())}", file=sys.stderr)


@contextmanager
def progress_display() -> Iterator[Progress]:
    """Show progress and the time left: as bars on a terminal, or as occasional lines in a log."""
    if not sys.stderr.isatty() or "LOCAL_RANK" in os.environ:
        yield _ProgressLines()
        return
    from rich import progress as bars
    from rich.console import Console

    columns = (*bars.Progress.get_default_columns(), bars.TextColumn("left"))
    console = Console(stderr=True)
    with bars.Progress(*columns, console=console, transient=True, redirect_stdout=False) as display:
        stages: dict[str, bars.TaskID] = {}

        def update(stage: str, done: int, total: int) -> None:
            if stage not in stages:
                stages[stage] = display.add_task(printable(stage).replace("[", "\\["))
            elif done < display.tasks[stages[stage]].completed:  # the stage has come round again
                display.reset(stages[stage])
            display.update(stages[stage], completed=done, total=total)

        yield update


class _ProgressLines:
    def __init__(self) -> None:
        self._stage: str | None = None
        self._first = self._last = 0
        self._started = self._shown = time.monotonic()

    def __call__(self, stage: str, done: int, total: int) -> None:
        now = time.monotonic()
        if stage != self._stage or done <= self._last:
            self._stage, self._first, self._started = stage, done, now
        elif now - self._shown >= _LOG_SECONDS and not int(os.environ.get("RANK", 0)):
            self._shown = now
            left = round((now - self._started) / (done - self._first) * (total - done))
            line = f"{printable(stage)}: {done}/{total}, {left // 60}:{left % 60:02} left"
            print(line, file=sys.stderr, flush=True)
        self._last = done
