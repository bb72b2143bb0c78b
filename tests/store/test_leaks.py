"""What users share holds no path of theirs, and what they delete or guard stays so."""

import os
import shutil
import signal
import stat
import subprocess
import sys
import tempfile

import pytest
import tiny
from serving import Teacher, served
from tiny import files_with, holds

from diki.data.sources import read_labelled

posix_only = pytest.mark.skipif(os.name == "nt", reason="it needs POSIX's modes or signals")
SECRET = "ward-seven"


@pytest.fixture
def photos(tmp_path):
    return tiny.write_folders(tmp_path / SECRET / "photos", tiny.pairs("warm"))


def in_each_form(photos, form):
    files = sorted(photos.glob("*/*"))
    if form == "table":
        rows = ["path,label", *(f"{file},{file.parent.name}" for file in files)]
        table = photos.parents[1] / "t.csv"
        table.write_text("\n".join(rows))
        return table
    if form == "zip":
        return shutil.make_archive(photos, "zip", photos)
    return photos if form == "folder" else [(file, file.parent.name) for file in files]


@pytest.mark.parametrize("form", ["folder", "table", "zip", "pairs"])
def test_files_and_pages_hold_only_names_within_the_set(empty_bank, photos, siglip, tmp_path, form):
    tiny.images("warm")[0].save(photos / "pink/odd.png")
    (photos / "pink/broken.png").write_text("no picture")
    data = in_each_form(photos, form)
    empty_bank.learn(data, task="t", method="ridge", skip_unreadable=True)
    suspect = empty_bank.audit("t", report=tmp_path / "audit.html")[0]
    empty_bank.evaluate(data, report=tmp_path / "check.html", skip_unreadable=True)
    assert suspect.image.startswith(str(photos)) and suspect.image.endswith("odd.png")
    pages = tmp_path / "audit.html", tmp_path / "check.html"
    for file in (empty_bank.path / "tasks/t.safetensors", *pages):
        content = file.read_bytes()
        assert holds(content, "pink/odd.png")
        assert not any(
            holds(content, text) for text in (SECRET, tmp_path, siglip.parent, "diki-zip")
        )


def test_the_bank_knows_where_the_set_lay_for_as_long_as_the_task_is_there(
    empty_bank, photos, tmp_path
):
    empty_bank.learn(photos, task="first", method="ridge")
    (empty_bank.path / "tasks/first.safetensors").rename(empty_bank.path / "tasks/t.safetensors")
    empty_bank.update("t", tiny.write_folders(tmp_path / "later", tiny.pairs("plants")))
    empty_bank.audit("t", top=3, report=tmp_path / "audit.html")
    assert "gone or changed" not in (tmp_path / "audit.html").read_text()
    file = photos / "red/000.png"
    assert empty_bank.explain(file)[0].neighbours[0].image == str(file)
    shutil.rmtree(photos)
    assert empty_bank.update("t", forget=file).changes.removed == 1
    assert files_with(empty_bank, SECRET) == {"sources"}
    assert empty_bank.update("t", forget=photos).changes.removed == 29
    assert not files_with(empty_bank, SECRET)
    assert files_with(empty_bank, "later") == {"sources"}
    empty_bank.remove("t")
    assert not files_with(empty_bank, "later")


def test_a_task_from_another_bank_is_known_by_its_names(bank, empty_bank):
    shutil.copy(bank.path / "tasks/cold.safetensors", empty_bank.path / "tasks")
    assert empty_bank.update("cold", forget="blue/003.png").changes.removed == 1


def test_a_stored_task_loses_its_paths_when_it_is_downloaded_or_written(format_2, tmp_path):
    bank = format_2(photos := tmp_path / SECRET)
    before = bank.predict(tiny.images("cold"), task="cold")
    with served(bank, teach=True) as client:
        content = Teacher(client, "cold").get("/file").content
    assert holds(content, "blue/003.png") and not holds(content, SECRET)
    assert files_with(bank, SECRET) == {"tasks"}
    bank.update("cold", rename={"blue": "azure"})
    assert files_with(bank, SECRET) == {"sources", "cold"}  # the latter is its history
    assert bank.audit("cold", top=1)[0].image.startswith(str(photos))
    (bank.path / "tasks/cold.safetensors").write_bytes(content)
    tiny.assert_same_answers(bank.predict(tiny.images("cold"), task="cold"), before, 0)


@posix_only
def test_a_file_that_is_written_again_keeps_its_mode(bank, photos, tmp_path, cli):
    task, page, photo = (
        bank.path / "tasks/warm.safetensors",
        tmp_path / "a.html",
        photos / "red/000.png",
    )
    bank.remove("cold")
    page.touch()
    for file in (task, page, photo):
        file.chmod(0o600)
    bank.learn(photos, task="warm", method="ridge", replace=True)
    bank.audit("warm", report=page)
    cli("predict", bank.path, photo, "--sort-into", tmp_path / "out")
    files = [task, page, *bank.path.glob("sources/*"), *tmp_path.glob("out/*/*")]
    assert [stat.S_IMODE(file.stat().st_mode) for file in files] == [0o600] * 4


@pytest.mark.parametrize("action", ["forget", "remove", "replace"])
def test_what_a_killed_writer_left_goes_with_the_next_write(bank, action):
    for folder in (bank.path, bank.path / "tasks"):
        shutil.copy(bank.path / "tasks/cold.safetensors", folder / ".diki-draft-0123")
    assert files_with(bank, "blue/003.png") == {bank.path.name, "tasks"}
    if action == "forget":
        bank.update("cold", forget="blue/003.png")
    elif action == "remove":
        bank.remove("cold")
    else:
        bank.learn(tiny.pairs("plants"), task="cold", method="ridge", replace=True)
    assert files_with(bank, "blue/003.png") == ({"cold"} if action == "replace" else set())


def run_until(signal_number, stage, *arguments, **environment):
    """The command, which gets that signal as it first calls the function `stage`."""
    script = f"""if True:
        import os, signal, {stage.rpartition(".")[0]}
        {stage} = lambda *given, **options: signal.raise_signal({signal_number})
        from diki.__main__ import main
        main()
    """
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


@pytest.mark.slow
@posix_only
@pytest.mark.parametrize("name", ["SIGTERM", "SIGKILL"])
def test_an_unpacked_zip_does_not_outlive_its_command(bank, photos, tmp_path, monkeypatch, name):
    (scratch := tmp_path / "scratch").mkdir()
    archive, number = in_each_form(photos, "zip"), int(getattr(signal, name))
    done = run_until(
        number, "diki.bank.learn_task", "learn", bank.path, archive, TMPDIR=str(scratch)
    )
    assert (done.returncode, done.stderr) == (-number, "")
    if name == "SIGKILL":  # nothing can be done then, so the next zip's reader does it
        assert [*scratch.rglob("*.png")]
        monkeypatch.setattr(tempfile, "tempdir", str(scratch))
        in_use = read_labelled(archive)
        read_labelled(archive)
        assert len([*scratch.rglob("*.png")]) == len(in_use) == 30
    else:
        assert not [*scratch.glob("diki*")]


@pytest.mark.slow
@posix_only
def test_a_killed_sort_leaves_no_copy_under_its_real_name(bank, photos, tmp_path):
    arguments = ("predict", bank.path, photos, "--sort-into", tmp_path / "out")
    assert run_until(int(signal.SIGKILL), "os.fsync", *arguments).returncode == -signal.SIGKILL
    assert [*tmp_path.glob("out/.diki-draft-*")] and not [*tmp_path.glob("out/*/*")]


def test_each_task_keeps_its_own_folders_even_while_it_is_damaged(empty_bank, photos, tmp_path):
    empty_bank.learn(photos, task="one", method="ridge")
    file = empty_bank.path / "tasks/one.safetensors"
    content = file.read_bytes()
    file.write_bytes(content[:100])
    empty_bank.learn(shutil.copytree(photos, tmp_path / "twin"), task="two", method="ridge")
    file.write_bytes(content)
    assert empty_bank.audit("one", top=1)[0].image.startswith(str(photos))
    assert files_with(empty_bank, "twin") == {"sources"}
    empty_bank.remove("two")
    assert not files_with(empty_bank, "twin")
