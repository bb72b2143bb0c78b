"""The report's four files."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from diki.bench.registry import METHODS
from diki.bench.report.charts import protocol_chart
from diki.bench.report.entries import Entry, differences, entries_of, read_json, read_runs
from diki.bench.report.published import PUBLISHED
from diki.bench.report.tables import markdown_text, results_csv, results_table, study_table
from diki.errors import DikiError
from diki.pages.html import inline, render
from diki.store.atomic import write_whole


def write_report(folder: Path) -> list[Path]:
    order = {name: position for position, name in enumerate(METHODS)}
    runs = sorted(read_runs(folder), key=lambda r: (order.get(r["method"], 99), r["variant"] or ""))
    studies = [_study(file) for file in sorted((folder / "studies").glob("*.json"))]
    if not runs and not studies:
        raise DikiError(f"{folder} holds no results. Give the --out of `diki bench run`.")
    entries, warnings = entries_of(runs), differences(runs)
    by_protocol = defaultdict(list)
    for entry in entries:
        by_protocol[entry.runs[0]["protocol"]].append(entry)
    sections = [_section(protocol, group) for protocol, group in sorted(by_protocol.items())]

    tables = [*(part["table"] for part in (*sections, *studies)), PUBLISHED]
    notes = [f"> **Warning.** {markdown_text(warning)}\n" for warning in warnings]
    page = {"warnings": warnings, "sections": sections, "studies": studies, "published": PUBLISHED}
    contents = {
        "html": render("bench.html", **page),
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


def _section(protocol: str, entries: Sequence[Entry]) -> dict[str, Any]:
    runs = [run for entry in entries for run in entry.runs]
    about = "; ".join(dict.fromkeys(map(_conditions, runs))) + "."
    if differing := runs[0]["settings"].get("splits_differ"):
        about += f" The splits of {', '.join(differing)} differ from the published ones."
    return {
        "protocol": protocol,
        "about": about,
        "entries": entries,
        "table": results_table(entries, f"Measured: {protocol}"),
        "figure": inline(protocol_chart(entries)),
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
        "table": study_table(study),
        "figure": inline(picture.read_bytes()) if picture.exists() else None,
    }
