"""Full disks, damaged files, interruptions and other systems' encodings end in no traceback."""

import csv
import errno
import io
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tiny

from diki import DikiError
from diki.backbone import encoder
from diki.data import formats
from diki.store import folder

posix = pytest.mark.skipif(os.name != "posix", reason="it needs POSIX's files or signals")


def diki(*arguments, **options):
    command = [sys.executable, "-m", "diki", *map(str, arguments)]
    return subprocess.run(
        command, **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    )


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="there is no /dev/full")
@pytest.mark.parametrize("arguments", [["tasks", "BANK"], ["remove", "BANK", "warm"], ["--help"]])
def test_output_to_a_full_disk_is_one_error(bank, arguments):
    with Path("/dev/full").open("w") as full:
        done = diki(*(bank.path if word == "BANK" else word for word in arguments), stdout=full)
    assert done.returncode == 1
    assert b"No space left" in done.stderr and len(done.stderr.splitlines()) == 1


@pytest.mark.parametrize("key", ["id", "revision", "fingerprint"])
@pytest.mark.parametrize("value", [None, 3, [], ""])
def test_a_wrong_value_in_bank_json_is_named(cli, bank, data, key, value):
    manifest = json.loads((bank.path / "bank.json").read_text())
    manifest["backbone"][key] = value
    (bank.path / "bank.json").write_text(json.dumps(manifest))
    run = cli("predict", bank.path, data / "warm/test/red")
    assert (f"its {key} is" in run.err) == ((key, value) != ("revision", None))


def test_no_top_lists_every_label_and_a_wrong_one_is_refused(bank):
    image, labels = tiny.images("warm")[0], list("abcdefg")
    assert len(bank.predict(image, labels=labels, top=None)[0].top) == 7
    assert len(bank.suggest("warm", tiny.images("warm", 8), top=None)) == 20
    for top in ("3", 2.5, 0):
        with pytest.raises(DikiError, match="whole and at least 1"):
            bank.predict(image, top=top)


def test_a_read_only_bank_is_refused_before_any_image_is_encoded(bank, data, monkeypatch):
    def refused(*_):
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(folder, "draft", refused)
    monkeypatch.setattr(encoder, "frozen_pass", None)
    with pytest.raises(DikiError, match=r"Cannot write to .*Read-only"):
        bank.learn(data / "plants")
    with pytest.raises(DikiError, match=r"Cannot write to .*Read-only"):
        bank.update("warm", data / "plants")


def test_lack_of_memory_anywhere_is_one_sentence(cli, bank, data, tmp_path, monkeypatch):
    def exhausted(*_):
        raise MemoryError

    monkeypatch.setattr(formats, "read_delimited", exhausted)
    (tmp_path / "a.csv").touch()
    run = cli("learn", bank.path, tmp_path / "a.csv")
    assert run.code == 1 and "not enough memory to read" in run.err and "a.csv" in run.err
    monkeypatch.setattr(folder.BankFolder, "describe", exhausted)
    assert "not enough memory" in cli("tasks", bank.path).err


@pytest.mark.slow
@posix
@pytest.mark.parametrize("module", ["typer", "torch", "numpy._core"])
def test_ctrl_c_during_an_import_ends_quietly(bank, data, module):
    script = f"""if True:
        import runpy, signal, sys
        class Interrupter:
            def find_spec(name, *_):
                if name == {module!r}:
                    signal.raise_signal(signal.SIGINT)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.meta_path.insert(0, Interrupter)
        runpy.run_module("diki", run_name="__main__")
    """
    command = [sys.executable, "-c", script, "learn", bank.path, data / "plants"]
    done = subprocess.run(command, capture_output=True)
    assert (done.returncode, done.stderr.strip(), len(bank.tasks())) == (130, b"", 2)


@posix
def test_ctrl_c_in_a_finaliser_is_not_lost():
    script = """if True:
        import signal, time
        from diki import __main__, cli
        class Interrupted:
            def __del__(self):
                signal.raise_signal(signal.SIGINT)
        def work():
            Interrupted()
            for _ in range(3000):
                time.sleep(0.01)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        cli.main = work
        __main__.main()
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True)
    assert (done.returncode, done.stderr) == (130, b"")


@posix
@pytest.mark.parametrize("name", ["a\r=1+1.png", "a\n=1+1.png", 'a\r\n",=1.png'])
def test_a_line_break_in_a_name_stays_in_its_cell(cli, bank, tmp_path, name):
    tiny.images("warm")[0].save(tmp_path / name)
    run = cli("predict", bank.path, tmp_path / name, "--format", "csv")
    (row,) = csv.DictReader(io.StringIO(run.out, newline=""))
    assert (row["image"], row["label"]) == (str(tmp_path / name), "red")


@pytest.mark.slow
def test_csv_and_paths_are_utf_8_on_a_windows_code_page(bank, data, tmp_path):
    image = shutil.copy(next((data / "warm/test/red").iterdir()), tmp_path / "猫.png")
    given = f"{image}\r\n".encode("utf-8-sig")
    windows = os.environ | {"PYTHONIOENCODING": "cp1252"}
    done = diki("predict", bank.path, "-", "-", "--format", "csv", input=given, env=windows)
    (row,) = csv.DictReader(io.StringIO(done.stdout.decode()))
    assert (row["image"], row["label"]) == (str(image), "red")
