"""One task's file answers alone, and its copy for sharing holds only what that takes."""

import pickle
import shutil

import numpy as np
import pytest
import tiny
from safetensors.numpy import load_file
from serving import Teacher, png, served
from tiny import FP32

from diki import Bank, DikiError
from diki.backbone import checkpoint

IMAGES = tiny.images("warm") + tiny.images("plants", 1)


@pytest.fixture
def copy(bank, tmp_path):
    bank.export("warm", file := tmp_path / "out/warm.safetensors")
    return file


@pytest.mark.parametrize(
    ("data", "options"),
    [
        (tiny.pairs("warm"), {}),
        (tiny.pairs("warm"), {"method": "diki", "epochs": 1}),
        ([(it, [name]) for it, name in tiny.pairs("warm")], {"multi_label": True}),
        (tiny.parts(), {"good": "good"}),
    ],
    ids=["branch", "paper", "tags", "inspection"],
)
def test_a_copy_answers_exactly_as_the_task_and_holds_no_hash(empty_bank, tmp_path, data, options):
    version = empty_bank.learn(data, task="t", **options).version
    report = empty_bank.export("t", file := tmp_path / "t.safetensors")
    asked = {"images": [*IMAGES, tiny.part(50, "rust")], "task": "t", "min_accuracy": 0.8}
    assert Bank.open(file, **FP32).predict(**asked) == empty_bank.predict(**asked)
    assert Bank.open(file).predict(IMAGES[0])[0].task == "t"
    assert (report.version, report.size) == (version, file.stat().st_size)
    content, digests = file.read_bytes(), tiny.stored(empty_bank, "t")[1]["digests"]
    assert len(digests) and not any(np.int64(each).tobytes() in content for each in digests)
    assert not [name for name in load_file(file) if name.startswith("examples")]


def test_the_command_says_what_the_copy_still_reveals(cli, bank, siglip, tmp_path):
    run = cli("export", bank.path, "warm", file := tmp_path / "warm.safetensors")
    kept = len(load_file(file)["gate.anchors.embedding"])
    assert f"features and labels of {kept} of the 30 examples" in run.out
    assert not any(it in file.read_bytes() for it in (b"003.png", bytes(siglip.parent)))


@pytest.mark.parametrize("is_copy", [True, False])
def test_every_reading_command_takes_the_file(cli, bank, copy, data, tmp_path, is_copy):
    file = copy if is_copy else shutil.copy(bank.path / "tasks/warm.safetensors", tmp_path)
    photo = next(data.glob("warm/test/red/*"))
    assert cli("predict", file, photo, "--format", "jsonl").rows[0]["label"] == "red"
    assert cli("evaluate", file, data / "warm", "--json").json["accuracy"] == 1
    assert cli("explain", file, photo, "--out", tmp_path / "why.png").code == 0
    assert cli("tasks", file, "--json").json == [bank.tasks()[1].to_dict()]
    with served(Bank.open(file, **FP32)) as client:
        (row,) = client.post("/predict", files={"images": png(IMAGES[0])}).json()
    assert (row["label"], row["version"]) == ("red", bank.tasks()[1].version)


def test_a_copy_counts_no_training_image_that_it_can_tell(copy):
    found = Bank.open(copy).evaluate(tiny.pairs("warm") + tiny.pairs("warm", 5, seed=1))
    kept = len(load_file(copy)["gate.anchors.embedding"])
    assert (found.images, found.training_images) == (45 - kept, kept) and kept > 25
    assert any(f"knows only {kept} of its 30" in each for each in found.warnings)


def test_a_file_is_never_changed_and_nothing_is_written_beside_it(cli, copy, data):
    content = copy.read_bytes()
    for words in (["update", copy, "warm", data / "warm"], ["train", copy, "warm"]):
        assert "only answers" in cli(*words).err
    for command in ("history", "undo", "remove"):
        assert cli(command, copy, "warm").code == 1
    with pytest.raises(DikiError, match="only answers"):
        Bank.open(copy).learn(data / "cold")
    assert ([*copy.parent.iterdir()], copy.read_bytes()) == ([copy], content)


def test_a_copy_in_a_bank_answers_and_cannot_be_taught(bank, copy, data):
    before = bank.predict(IMAGES)
    shutil.copy(copy, bank.path / "tasks")
    assert bank.predict(IMAGES) == before
    with pytest.raises(DikiError, match="copy for sharing"):
        bank.update("warm", data / "plants")
    with served(bank, teach=True) as client:
        Teacher(client, "warm").add(IMAGES[:1], "red", status=422)
        assert Teacher(client, "warm").get("/file").content == copy.read_bytes()


def test_an_export_replaces_a_copy_but_never_a_task_or_a_model(bank, copy, siglip):
    bank.export("cold", copy)
    for file in (bank.path / "tasks/warm.safetensors", siglip / "model.safetensors"):
        content = file.read_bytes()
        with pytest.raises(DikiError, match="no copy for sharing"):
            bank.export("warm", file)
        assert file.read_bytes() == content


def test_on_another_machine_a_local_model_lies_beside_the_file(copy, siglip, monkeypatch):
    monkeypatch.setattr(checkpoint, "_folder_note", lambda _: copy.parent / "nowhere/note")
    with pytest.raises(DikiError, match=f"put its folder.*{siglip.name}"):
        Bank.open(copy)
    tiny.save_siglip(beside := copy.with_name(siglip.name), seed=1)
    with pytest.raises(DikiError, match=r"weights .* have changed"):
        Bank.open(copy)
    shutil.rmtree(beside)
    shutil.copytree(siglip, beside)
    assert Bank.open(copy).predict(IMAGES[0])[0].label == "red"


@pytest.mark.parametrize("name", ["bank-1", "bank-2"])
def test_a_file_of_an_old_format_finds_its_model_on_the_hub(stored_backbone, tmp_path, name):
    bank = Bank.open(shutil.copytree(tiny.FORMATS / name, tmp_path / "old"), **FP32)
    for task in bank.tasks():
        alone = shutil.copy(bank.path / f"tasks/{task.name}.safetensors", tmp_path)
        bank.export(task.name, copy := tmp_path / f"out/{task.name}.safetensors")
        expected = bank.predict(IMAGES, task=task.name)
        for file in (alone, copy):
            assert Bank.open(file, **FP32).predict(IMAGES, task=task.name) == expected


@pytest.mark.parametrize("content", [None, b"", b"no task"])
def test_a_file_that_is_missing_or_no_task_is_named(cli, tmp_path, content):
    file = tmp_path / "steel.safetensors"
    if content is not None:
        file.write_bytes(content)
    run = cli("predict", file, "photo.jpg")
    assert run.code == 1 and str(file) in run.err


def test_a_pickle_holds_a_banks_place_and_options_and_no_model(bank, copy, monkeypatch):
    arrays = [np.array(image)[..., ::-1] for image in IMAGES]
    for path in (bank.path, copy):
        monkeypatch.chdir(path.parent)
        opened = Bank.open(path.name, bgr=True, **FP32)
        expected, content = opened.predict(arrays), pickle.dumps(opened)
        monkeypatch.chdir(path.anchor)
        assert len(content) < 1000 and pickle.loads(content).predict(arrays) == expected
        assert expected[0].label == "red"
