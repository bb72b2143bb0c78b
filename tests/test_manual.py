"""The manual's examples run, with a tiny model cached under the default backbone's name."""

import os
import re
import runpy
import shlex
import shutil
import subprocess
import venv
from dataclasses import fields
from importlib.metadata import distribution
from pathlib import Path

import pytest
import tiny
from huggingface_hub import constants

import diki
from diki.defaults import BACKBONE

ROOT = Path(__file__).parents[1]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)


@pytest.fixture(autouse=True)
def workplace(tmp_path, siglip, data, monkeypatch):
    repository = tmp_path / "hub" / f"models--{BACKBONE.replace('/', '--')}"
    shutil.copytree(siglip, repository / "snapshots" / ("0" * 40))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("0" * 40)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.chdir(tmp_path)
    shutil.copytree(data / "cold", tmp_path / "photos/steel")
    for month, names in (
        ("april", ["crazing", "patches", "rolled-in_scale"]),
        ("may", ["crazing", "scratches"]),
    ):
        for name, folder in zip(names, (data / "cold/train").iterdir(), strict=False):
            shutil.copytree(folder, tmp_path / "photos" / month / name)
    for name in ("sheet.jpg", "cat.jpg"):
        tiny.images("plants")[0].save(name)


def run_commands(cli, page):
    """What the page's `diki` commands printed. The others go to the shell."""
    printed = []
    for line in re.findall(r"^\$ (.*)", "".join(blocks(page, "console")), re.MULTILINE):
        if not line.startswith("diki "):
            subprocess.run(line, shell=True, check=True)
            continue
        command, _, file = line.partition(" > ")
        run = cli(*shlex.split(command)[1:])
        assert run.code == 0, (line, run.err)
        printed.append(run.out)
        if file:
            Path(file).write_text(run.out, "utf-8", newline="")
    return "".join(printed)


needs_a_shell = pytest.mark.skipif(os.name == "nt", reason="the page's commands are for POSIX")


@needs_a_shell
def test_the_readmes_commands_run(cli):
    assert "'rolled-in_scale' is now 'scale'" in run_commands(cli, "README.md")


@pytest.mark.slow
@needs_a_shell
def test_the_guides_commands_run(cli):
    names = dict(zip(tiny.DOMAINS["warm"], ["charlock", "cleavers", "mayweed"], strict=True))
    train, test = ([(i, names[n]) for i, n in tiny.pairs("warm", 16, seed=s)] for s in (0, 1))
    tiny.write_folders(Path("weeds"), train)
    tiny.write_folders(Path("test"), test)
    next(image for image, name in test if name == "cleavers").save("weeds/charlock/100.jpg")
    Path("inbox").mkdir()
    for number, (image, _) in enumerate(tiny.pairs("warm", 16, seed=2)):
        image.save(f"inbox/{600 + number}.jpg")
    printed = run_commands(cli, "docs/guide.md")
    assert re.search(r"score\n.*charlock/100.jpg +\w+ +charlock +cleavers", printed)
    assert "Relabelled 1 image." in printed and "Added 40 images." in printed
    assert all(Path(file).exists() for file in ("check.html", "why.png", "sorted", "weeds.onnx"))


def test_the_page_on_updates_runs(cli):
    cli("learn", "my-bank", "photos/april", "--task", "steel", "--method", "ridge")
    assert "steel is at version" in run_commands(cli, "docs/updating.md")


def test_the_data_page_runs(cli):
    assert "Format: split-folders" in run_commands(cli, "docs/data.md")


def test_the_inspection_page_runs(cli, capsys):
    tiny.write_folders(Path("frames"), tiny.parts(kinds=()))
    tiny.write_folders(Path("defects"), [it for it in tiny.parts(0, 14) if it[1] != "good"])
    test = [(tiny.part(seed), "good") for seed in range(30, 40)] + [
        (tiny.part(9, "paint"), "paint")
    ]
    tiny.write_folders(Path("test"), test)
    for name, (image, _) in zip(("a.jpg", "b.jpg", "part.jpg"), test[-3:], strict=True):
        image.save(name, "PNG")
    assert "Caught: 'paint' 100.0%" in run_commands(cli, "docs/inspection.md")
    exec(*blocks("docs/inspection.md", "python"), {})
    assert re.fullmatch(r"pass\nlook at \(.*\)\n", capsys.readouterr().out)


PAGES = ["reference/python", "updating", "trust", "data"]


@pytest.mark.parametrize("page", ["README.md", *(f"docs/{name}.md" for name in PAGES)])
def test_the_python_runs(page, capsys):
    exec("\n".join(blocks(page, "python")), {})
    assert capsys.readouterr().out


@pytest.mark.slow
def test_an_export_answers_in_an_environment_without_torch(cli, tmp_path):
    assert cli("learn", "my-bank", "photos/steel").code == 0
    (command,) = re.findall(r"^\$ diki (.*)", blocks("docs/export.md", "console")[0], re.MULTILINE)
    assert cli(*shlex.split(command)).code == 0
    tiny.images("cold")[0].save("sheet.jpg", quality=100)

    venv.create(tmp_path / "env", symlinks=True)
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    for installed in map(distribution, ("onnxruntime", "numpy", "pillow")):
        for name in {file.parts[0] for file in installed.files} - {".."}:
            (packages / name).symlink_to(installed.locate_file(name))

    def python(program):
        command = [tmp_path / "env/bin/python", "-I", "-c", program]
        return subprocess.run(command, capture_output=True, text=True)

    assert "No module named 'torch'" in python("import torch").stderr
    label, score, _ = python(blocks("docs/export.md", "python")[0]).stdout.split()
    (expected,) = cli("predict", "my-bank", "sheet.jpg", "--format", "jsonl").rows
    assert (label, float(score)) == ("blue", pytest.approx(expected["score"], abs=0.02))


def test_the_reference_of_the_commands_is_what_the_code_gives():
    page = runpy.run_path(str(ROOT / "docs/reference/generate.py"))["page"]()
    assert "- `--max-miss P`" in page
    assert (ROOT / "docs/reference/command-line.md").read_text("utf-8") == page, "run `make docs`"


def test_the_reference_of_results_names_every_key():
    page = (ROOT / "docs/reference/results.md").read_text("utf-8")
    kinds = ["Prediction", "LearnReport", "Evaluation", "DataReport", "Suspect", "Version"]
    kinds = [getattr(diki, name) for name in (*kinds, "ExportReport", "TaskInfo")]
    keys = {field.name for kind in kinds for field in fields(kind)}
    assert keys <= set(re.findall(r"`(\w+)`", page))


def test_every_link_between_pages_leads_to_a_file_and_a_heading():
    anchored = 0
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("benchmarks/*.md")):
        for link in re.findall(r"\]\((?!https?:)([^)]+)", page.read_text("utf-8")):
            name, _, anchor = link.partition("#")
            target = page.parent / (name or page.name)
            assert target.exists(), (page.name, link)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]
                assert anchor in anchors, (page.name, link)
                anchored += 1
    assert anchored
