"""The report's four files."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from diki.bench.protocol import built_in_protocols, load_protocol
from diki.bench.report.charts import Style, protocol_chart, styles_of
from diki.bench.report.entries import Entry, differences, entries_of, read_json, read_runs
from diki.bench.report.published import PUBLISHED
from diki.bench.report.tables import (
    Table,
    figure_text,
    markdown_text,
    results_csv,
    results_table,
    study_tables,
)
from diki.errors import DikiError
from diki.review.pages import inline, render
from diki.store.atomic import write_whole


def write_report(folder: Path) -> list[Path]:
    runs = read_runs(folder)
    studies = [_study(file) for file in sorted((folder / "studies").glob("*.json"))]
    if not runs and not studies:
        raise DikiError(f"{folder} holds no results. Give the --out of `diki bench run`.")
    entries, warnings = entries_of(runs), differences(runs)
    by_protocol = defaultdict(list)
    for entry in entries:
        by_protocol[entry.protocol].append(entry)
    styles, overview = styles_of(entries), _overview(list(by_protocol.values()))
    sections = [_section(group, styles) for group in by_protocol.values()]

    tables = [overview, *(t for part in (*sections, *studies) for t in part["tables"]), PUBLISHED]
    tables = [table for table in tables if table.rows]
    notes = [f"> **Warning.** {markdown_text(warning)}\n" for warning in warnings]
    page = {"overview": overview, "sections": sections, "studies": studies}
    contents = {
        "html": render("bench.html", warnings=warnings, published=PUBLISHED, **page),
        "md": "\n".join(
            ["# Benchmark\n", *notes, *(table.markdown() for table in tables)]
        ).encode(),
        "csv": results_csv(entries).encode(),
        "tex": "\n".join(table.latex() for table in tables).encode(),
    }
    for suffix, content in contents.items():
        write_whole(folder / f"report.{suffix}", content)
    for warning in warnings:
        logging.getLogger("diki").warning("%s", warning)
    return [folder / f"report.{suffix}" for suffix in contents]


def _overview(groups: Sequence[Sequence[Entry]]) -> Table:
    """Each group is one protocol's entries, the best first."""

    def last(entry: Entry) -> str:
        return figure_text("last", {"mean": entry.spread("last")["mean"]})

    rows = []
    for entries in groups:
        leaders = [entry.label for entry in entries if last(entry) == last(entries[0])]
        frozen = next((last(entry) for entry in entries if entry.label == "zero-shot"), "–")
        about = _about(entries)
        rows.append([entries[0].protocol, about, ", ".join(leaders), last(entries[0]), frozen])
    return Table("Protocols", ["Protocol", "What it is", "Leader", "Its Last", "Zero-shot"], rows)


def _about(entries: Sequence[Entry]) -> str:
    said = [run.get("about") for entry in entries for run in entry.runs]
    if entries[0].protocol in built_in_protocols():
        said.append(load_protocol(entries[0].protocol).about)
    return next(filter(None, said), f"the tasks {', '.join(entries[0].tasks)}")


def _section(entries: Sequence[Entry], styles: dict[str, Style]) -> dict[str, Any]:
    protocol, chart = entries[0].protocol, protocol_chart(entries, styles)
    runs = [run for entry in entries for run in entry.runs]
    about = "; ".join(dict.fromkeys(map(_conditions, runs))) + "."
    if differing := runs[0]["settings"].get("splits_differ"):
        about += f" The splits of {', '.join(differing)} differ from the published ones."
    return {
        "protocol": protocol,
        "about": about,
        "entries": entries,
        "tables": [results_table(entries, f"Measured: {protocol}")],
        "figure": chart and inline(chart),
    }


def _conditions(run: dict[str, Any]) -> str:
    device = run.get("hardware", {}).get("device", "unknown hardware")
    return f"{run['backbone']} in {run['settings'].get('precision')}, on {device}"


def _study(file: Path) -> dict[str, Any]:
    study = read_json(file, {"study", "varies", "finding", "protocol", "metrics", "arms"})
    picture = file.with_suffix(".png")
    finding = study["finding"] and f" The paper's finding: {study['finding']}"
    return {
        "name": study["study"],
        "about": f"On {study['protocol']}: {study['varies']}.{finding}",
        "tables": study_tables(study),
        "figure": inline(picture.read_bytes()) if picture.exists() else None,
    }
