"""`diki bench report`."""

import csv
import json
import re

import pytest

from diki.bench.report.charts import styles_of
from diki.bench.report.entries import entries_of, read_runs


def store(folder, method, matrix, protocol="p", variant=None, **settings):
    run = {"protocol": protocol, "about": f"what {protocol} is", "method": method}
    run |= {"variant": variant, "backbone": "tiny", "matrix": matrix, "settings": settings}
    file = folder / protocol / f"{method}-{variant}" / "seed-0.json"
    file.parent.mkdir(parents=True)
    file.write_text(json.dumps(run | {"tasks": ["warm", "cold"][: len(matrix)]}))
    return file


def test_the_report_opens_with_leaders_and_sorts_and_marks_its_tables(cli, tmp_path):
    store(tmp_path, "zero-shot", [[40, 60], [40, 60]])
    store(tmp_path, "finetune", [[90, 30], [50, 90]])
    store(tmp_path, "ridge", [[80, 60], [80, 90]])
    assert cli("bench", "report", tmp_path).code == 0
    lines = (tmp_path / "report.md").read_text().splitlines()
    assert [line for line in lines if re.match(r"\| [a-z-]+ ", line)] == [
        "| p | what p is | ridge | 85.0 | 50.0 |",
        "| ridge | **60.0** | **77.5** | **85.0** | 1 |",
        "| finetune | 30.0 | 65.0 | 70.0 | 1 |",
        "| zero-shot | **60.0** | 50.0 | 50.0 | 1 |",
    ]
    page = (tmp_path / "report.html").read_text()
    assert page.index("what p is") < page.index("Measured: p") < page.index("<b>85.0</b>")
    assert r"\textbf{85.0}" in (tmp_path / "report.tex").read_text()


def test_runs_on_the_lines_of_one_file_give_the_same_report(cli, tmp_path):
    apart, joined = tmp_path / "apart", tmp_path / "joined"
    files = [store(apart, name, [[80, 60], [n, 90]]) for name, n in (("ridge", 80), ("lwf", 40))]
    joined.mkdir()
    (joined / "p.runs.jsonl").write_text("".join(f"{file.read_text()}\r\n\n" for file in files))
    assert [cli("bench", "report", folder).code for folder in (apart, joined)] == [0, 0]
    assert "| lwf | 60.0 | 67.5 | 65.0 | 1 |" in (joined / "report.md").read_text()
    assert (joined / "report.md").read_text() == (apart / "report.md").read_text()


def test_one_task_gets_no_chart_and_no_transfer(cli, tmp_path):
    store(tmp_path, "ridge", [[80]])
    cli("bench", "report", tmp_path)
    page = (tmp_path / "report.html").read_text()
    assert "<img" not in page and "<th>Transfer</th>" not in page and "<th>Last</th>" in page


def test_a_method_has_one_colour_whatever_its_rank_or_variant(tmp_path):
    store(tmp_path, "rail", [[90]])
    store(tmp_path, "ridge", [[80]])
    store(tmp_path, "ridge", [[80]], "q", "no-lookup")
    styles = styles_of(entries_of(read_runs(tmp_path)))
    assert styles["ridge"]["color"] == styles["ridge-no-lookup"]["color"] != styles["rail"]["color"]
    assert styles["ridge"] != styles["ridge-no-lookup"]


@pytest.mark.parametrize(
    ("matrix", "candidates", "message"),
    [
        ([[None, 40], [None, 100]], "own", "has empty cells, the first for 'warm' after"),
        ([[90, None], [80, 100]], "own", "has empty cells, the first for 'cold' after"),
        ([[90, None], [None, 100]], "seen", "has empty cells"),
        ([[90], [80, 100]], "own", "is not 2 rows of 2 cells"),
        ([[90, ""], [80, 100]], "own", "no table of numbers"),
        ([[90, float("nan")], [80, 100]], "own", "no percentage"),
    ],
)
def test_a_matrix_with_holes_is_refused(cli, tmp_path, matrix, candidates, message):
    file = store(tmp_path, "ridge", matrix, candidates=candidates)
    run = cli("bench", "report", tmp_path)
    assert run.code == 1 and message in run.err and str(file) in run.err
    assert not (tmp_path / "report.html").exists()


def test_a_class_incremental_matrix_is_empty_above_its_diagonal(cli, tmp_path):
    store(tmp_path, "cil-l2p", [[90, None], [80, 100]], candidates="seen")
    assert cli("bench", "report", tmp_path).code == 0


def test_the_report_has_every_form_and_keeps_text_as_text(cli, bench_cli, protocol, tmp_path):
    protocol.write_text(protocol.read_text().replace('name = "warm"', 'name = "<i>$^"'))
    bench_cli("run", protocol, "--method", "rail", "--method", "ridge", "--seed", 0, "--seed", 1)
    run = cli("bench", "report", out := tmp_path / "out")
    assert (run.code, run.err) == (0, "")
    page = (out / "report.html").read_text()
    assert "&lt;i&gt;" in page and "<i>" not in page
    assert not re.search(r'(src|href)="(?!data:|#)', page)
    assert page.index("Measured: toy") < page.index("Published, not measured")
    rows = list(csv.DictReader((out / "report.csv").read_text().splitlines()))
    assert sorted((row["method"], row["seeds"]) for row in rows) == [("rail", "2"), ("ridge", "2")]
    assert " ± " in (out / "report.md").read_text()
    assert r"$\pm$" in (out / "report.tex").read_text()


def test_the_report_warns_when_runs_differ(cli, bench_cli, protocol, tmp_path):
    bench_cli("run", protocol, "--method", "rail")
    bench_cli("run", protocol, "--method", "rail", "--validate")
    protocol.write_text("shots = 4" + protocol.read_text())
    bench_cli("run", protocol, "--method", "ridge")
    warnings = cli("bench", "report", tmp_path / "out").err
    assert "differ in protocol" in warnings and "differ in splits: rail against ridge" in warnings


def test_the_report_names_every_machine_that_ran(cli, bench_cli, protocol, tmp_path):
    bench_cli("run", protocol, "--method", "rail", "--method", "ridge")
    for number, file in enumerate((tmp_path / "out/toy").glob("*/seed-0.json")):
        run = json.loads(file.read_text())
        file.write_text(json.dumps(run | {"hardware": {"device": f"machine {number}"}}))
    cli("bench", "report", tmp_path / "out")
    page = (tmp_path / "out/report.html").read_text()
    assert "on machine 0" in page and "on machine 1" in page
