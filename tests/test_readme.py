"""The README's examples run, with a tiny model cached under the default backbone's name."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
import tiny
from huggingface_hub import constants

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


def test_the_commands_run(cli):
    commands = re.findall(r"^\$ diki (.*)", "".join(blocks("README.md", "console")), re.MULTILINE)
    assert len(commands) >= 3
    for command in commands:
        assert cli(*shlex.split(command)).code == 0, command


PAGES = ["python", "updating", "trust", "labelling", "tags"]


@pytest.mark.parametrize("page", ["README.md", *(f"docs/{name}.md" for name in PAGES)])
def test_the_python_runs(page, capsys):
    exec("\n".join(blocks(page, "python")), {})
    assert capsys.readouterr().out


def test_every_link_between_pages_leads_to_a_file():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text("utf-8")):
            assert (page.parent / target).exists(), (page.name, target)
