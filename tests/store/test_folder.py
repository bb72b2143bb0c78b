"""A bank survives kills, full disks, other writers and files from elsewhere."""

import json
import multiprocessing
import os
import shutil
import signal
import sys
from itertools import count
from unittest.mock import Mock

import pytest
import tiny
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from tiny import FP32

from diki import Bank, DikiError
from diki.backbone.checkpoint import SavedWeights
from diki.backbone.hardware import Hardware
from diki.bank import bank_at
from diki.store import atomic
from diki.store.folder import BankFolder, TaskContent
from diki.store.history import History, Note

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="it forks, and sends signals")
WRITERS = ("draft", "publish", "write", "_put", "_create", "remove", "update", "locked")
WRITERS += ("undo", "recording", "link", "_make_room")
PLANTS = tiny.pairs("plants", 4)


def contents(path):
    return {name: file.read_bytes() for name, file in BankFolder(path).files().items()}


def started(job, refusal=None):
    """A process that exits with 0, or with 7 if the job is refused in those words."""

    def run():
        try:
            job()
        except DikiError as error:
            if refusal and refusal in str(error):
                os._exit(7)
            raise

    process = multiprocessing.get_context("fork").Process(target=run)
    process.start()
    return process


def exit_code(process):
    process.join(60)
    return process.exitcode


def meeting_of(processes):
    """A barrier, and an event that is set once they have all reached it."""
    context = multiprocessing.get_context("fork")
    met = context.Event()
    return context.Barrier(processes, met.set), met


def unborn(path, siglip):
    """As `diki learn` opens a bank that is not there yet."""
    return bank_at(BankFolder(path), siglip, Hardware.choose(**FP32))


def killed_at(moment, job):
    """Runs the job, and sends it SIGKILL just before that line among those of the writing code."""
    lines = count()

    def trace(frame, event, _):
        if event == "line" and next(lines) == moment:
            os.kill(os.getpid(), signal.SIGKILL)
        writes = frame.f_code.co_name in WRITERS
        return trace if writes and f"{os.sep}diki{os.sep}" in frame.f_code.co_filename else None

    return exit_code(started(lambda: (sys.settrace(trace), job())))


def test_the_kills_below_name_functions_that_exist():
    assert all(
        any(hasattr(it, name) for it in (atomic, BankFolder, Bank, History)) for name in WRITERS
    )


@pytest.mark.slow
@linux_only
@pytest.mark.parametrize("action", ["learn", "replace", "remove", "first"])
def test_a_kill_at_any_line_leaves_the_bank_before_or_after(bank, siglip, tmp_path, action):
    version, note = bank.learn(PLANTS, task="plants", method="ridge").version, Note("Learned.")
    content, record = contents(bank.path)["plants"], BankFolder(bank.path).backbone()
    bank.remove("plants")
    written = TaskContent([content], version, "ab", b"{}")
    before = {} if action == "first" else contents(bank.path)
    name = "plants" if action in ("learn", "first") else "warm"
    after = {"cold": before["cold"]} if action == "remove" else before | {name: content}
    outcomes = []
    for moment in count():
        folder = BankFolder(tmp_path / str(moment))
        if action != "first":
            shutil.copytree(bank.path, folder.path)

        def job(folder=folder):
            if action == "remove":
                return folder.remove(name)
            return folder.write(name, written, record, note, replace=action == "replace")

        code = killed_at(moment, job)
        outcomes.append(contents(folder.path))
        folder.write("later", written, record, note, replace=False)
        assert not [*folder.path.rglob(".diki-draft-*")]
        assert [task.error for task in folder.describe()] == [None] * (len(outcomes[-1]) + 1)
        if code != -signal.SIGKILL:
            break
    assert (code, outcomes[0], outcomes[-1]) == (0, before, after)
    assert all(outcome in (before, after) for outcome in outcomes)


@pytest.mark.slow
@linux_only
def test_a_kill_at_any_line_of_an_update_leaves_the_old_task_or_the_new(bank):
    def update():
        bank.update("warm", PLANTS, rename={"red": "rose"})

    before = contents(bank.path)
    update()
    after, outcomes = contents(bank.path), []
    for moment in count():
        (bank.path / "tasks/warm.safetensors").write_bytes(before["warm"])
        code = killed_at(moment, update)  # which would wait for good behind a lock left standing
        outcomes.append(contents(bank.path))
        if code != -signal.SIGKILL:
            break
    assert (code, outcomes[0], outcomes[-2], outcomes[-1]) == (0, before, after, after)
    assert all(outcome in (before, after) for outcome in outcomes)


@pytest.mark.slow
@linux_only
def test_a_kill_at_any_line_of_an_undo_loses_neither_version(bank, tmp_path):
    old = contents(bank.path)
    report = bank.update("cold", PLANTS)
    new, outcomes = contents(bank.path), []
    for moment in count():
        folder = BankFolder(shutil.copytree(bank.path, tmp_path / str(moment)))
        code = killed_at(moment, lambda folder=folder: folder.undo("cold", None))
        outcomes.append(contents(folder.path))
        for version, expected in ((report.version, new), (report.previous_version, old)):
            folder.undo("cold", version)
            assert contents(folder.path) == expected
        if code != -signal.SIGKILL:
            break
    assert (code, outcomes[0], outcomes[-1]) == (0, new, old)
    assert all(outcome in (new, old) for outcome in outcomes)


@linux_only
def test_four_processes_update_one_task_and_all_land(bank):
    together, met = meeting_of(4)

    def update(name):
        def wait(stage, done, total):
            if (stage, done) == ("Encoding", total):
                together.wait(30)

        bank.update("cold", [(tiny.picture((9, 9, 9), ord(name)), name)], progress=wait)

    processes = [started(lambda name=name: update(name)) for name in "wxyz"]
    assert list(map(exit_code, processes)) == [0] * 4 and met.is_set()
    assert bank.tasks()[0].classes == ["blue", "navy", "teal", *"wxyz"]


@linux_only
@pytest.mark.parametrize("action", ["learn", "replace", "update"])
def test_a_full_disk_leaves_the_bank_as_it_was(bank, action):
    import resource

    def learn():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        if action == "update":
            bank.update("warm", PLANTS)
        else:
            name = "plants" if action == "learn" else "warm"
            bank.learn(PLANTS, task=name, method="ridge", replace=True)

    def files():
        return set(bank.path.rglob("*")) - {bank.path / ".diki-lock"}

    before = files(), contents(bank.path)
    assert exit_code(started(learn, "File too large")) == 7
    assert (files(), contents(bank.path)) == before


@linux_only
@pytest.mark.parametrize(("names", "codes"), [("ab", [0, 0]), ("aa", [0, 7])])
def test_two_processes_learn_into_one_new_bank(bank, siglip, tmp_path, names, codes):
    together, met = meeting_of(2)

    def learn(name):
        def wait(stage, done, total):
            if (stage, done) == ("Encoding", total):
                together.wait(30)

        unborn(tmp_path / "new", siglip).learn(PLANTS, task=name, method="ridge", progress=wait)

    processes = [started(lambda name=name: learn(name), "already has a task") for name in names]
    assert sorted(map(exit_code, processes)) == codes and met.is_set()
    assert len(Bank.open(tmp_path / "new").tasks()) == codes.count(0)


def test_a_task_is_shared_by_copying_its_file(bank, empty_bank):
    shutil.copy(bank.path / "tasks/warm.safetensors", empty_bank.path / "tasks/hot.safetensors")
    images = tiny.images("warm")
    there, here = empty_bank.predict(images, task="hot"), bank.predict(images, task="warm")
    assert [(one.label, one.score) for one in there] == [(one.label, one.score) for one in here]


def test_a_task_of_another_backbone_of_equal_shape_is_refused_by_name(bank, tmp_path):
    other = Bank.create(tmp_path / "other", backbone=tiny.save_siglip(tmp_path / "twin", seed=1))
    other.learn(PLANTS, task="plants", method="ridge")
    shutil.copy(other.path / "tasks/plants.safetensors", bank.path / "tasks")
    with pytest.raises(DikiError, match=r"plants\.safetensors was learned on the backbone .*twin"):
        bank.predict(tiny.images("warm"))
    assert bank.predict(tiny.images("warm"), task="warm")[0].label == "red"


def cut_off(file):
    file.write_bytes(file.read_bytes()[:-100])


def from_the_future(file):
    with safe_open(file, "pt") as opened:
        header = json.loads(opened.metadata()["diki"]) | {"format": 99}
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    save_file(tensors, file, {"diki": json.dumps(header)})


@pytest.mark.parametrize(("spoil", "remedy"), [(cut_off, "Copy it"), (from_the_future, "Upgrade")])
def test_an_unusable_file_is_named_and_can_be_listed_and_removed(cli, bank, data, spoil, remedy):
    spoil(bank.path / "tasks/cold.safetensors")
    run = cli("predict", bank.path, data / "warm")
    assert run.code == 1 and "cold.safetensors" in run.err and remedy in run.err
    listed = cli("tasks", bank.path, "--json").json
    assert [(task["name"], "error" in task) for task in listed] == [("cold", True), ("warm", False)]
    assert cli("remove", bank.path, "cold").code == 0
    assert cli("predict", bank.path, data / "warm").code == 0


@pytest.mark.parametrize(("text", "remedy"), [('{"form', "Restore"), ('{"format": 9}', "Upgrade")])
def test_an_unusable_bank_json_is_named_and_tasks_are_still_listed(cli, bank, text, remedy):
    (bank.path / "bank.json").write_text(text)
    with pytest.raises(DikiError, match=rf"bank\.json.*{remedy}"):
        Bank.open(bank.path)
    assert len(cli("tasks", bank.path, "--json").json) == 2


def test_a_bank_keeps_the_revision_that_it_was_made_with(tmp_path, monkeypatch):
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    repository = tmp_path / "models--maker--model"
    (repository / "refs").mkdir(parents=True)

    def release(number):
        tiny.save_siglip(repository / "snapshots" / (str(number) * 40), seed=number)
        (repository / "refs/main").write_text(str(number) * 40)

    release(1)
    bank = Bank.create(tmp_path / "bank", backbone="maker/model", **FP32)
    bank.learn(PLANTS, task="plants", method="ridge")
    release(2)
    images = tiny.images("plants")
    assert Bank.open(bank.path, **FP32).predict(images) == bank.predict(images)


def test_an_answer_reads_only_the_image_tower(bank, monkeypatch):
    read, getitem = [], SavedWeights.__getitem__
    monkeypatch.setattr(SavedWeights, "__getitem__", lambda s, k: read.append(k) or getitem(s, k))
    assert Bank.open(bank.path).predict(tiny.images("warm")[0])[0].label == "red"
    assert {name.split(".")[0] for name in read} == {"vision_model"}


def test_a_bank_opens_where_the_fingerprint_cannot_be_remembered(bank, monkeypatch):
    nowhere = Mock(return_value=bank.path / "no/such")
    monkeypatch.setattr("huggingface_hub.cached_assets_path", nowhere)
    assert Bank.open(bank.path).predict(tiny.images("warm")[0])[0].label == "red"
    assert nowhere.called


def test_changed_local_weights_are_refused(tmp_path):
    Bank.create(tmp_path / "bank", backbone=tiny.save_siglip(tmp_path / "model"))
    tiny.save_siglip(tmp_path / "model", seed=1)
    with pytest.raises(DikiError, match="have changed"):
        Bank.open(tmp_path / "bank")


def test_a_folder_that_holds_other_things_never_becomes_a_bank(siglip, tmp_path):
    (tmp_path / "thesis.tex").touch()
    with pytest.raises(DikiError, match=r"thesis\.tex"):
        Bank.create(tmp_path, backbone=siglip)
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.tex"]
