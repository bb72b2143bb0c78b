"""A task's file: what is written comes back, and the manual names all of it."""

import re
from pathlib import Path

import pytest
import tiny

from diki import Bank, DikiError
from diki.backbone.model import Backbone
from diki.store.task_file import read_stored, task_content

MANUAL = Path(__file__).parents[2] / "docs/reference/bank-format.md"


@pytest.fixture(scope="module")
def every_kind(tmp_path_factory, siglip, data):
    bank = Bank.create(tmp_path_factory.mktemp("kinds"), backbone=siglip, **tiny.FP32)
    bank.learn(data / "warm", epochs=1)
    bank.learn(data / "cold", method="diki", epochs=1)
    bank.learn(tiny.pairs("plants")[:10], task="one", good=False)
    bank.learn(data / "plants", task="inspects", good="moss", method="ridge")
    bank.learn(data / "plants", task="tags", multi_label=True)
    return bank


@pytest.mark.parametrize("name", ["warm", "cold", "one", "inspects", "tags"])
def test_a_task_that_is_read_and_written_again_has_the_same_bytes(every_kind, siglip, name):
    file, backbone = every_kind.path / f"tasks/{name}.safetensors", Backbone.load(siglip)
    _, task, examples = read_stored(file, backbone)
    assert b"".join(task_content(task, examples, backbone).pieces) == file.read_bytes()


def test_the_manual_names_every_key_and_tensor(every_kind):
    """A field's name is part of the format, so this also fails when one is renamed."""

    def keys(value):
        if isinstance(value, dict):
            yield from value
            value = [each for key, each in value.items() if key != "shares"]
        for each in value if isinstance(value, list) else ():
            yield from keys(each)

    written = set()
    for task in every_kind.tasks():
        header, arrays = tiny.stored(every_kind, task.name)
        written |= {*keys(header), *(word for name in arrays for word in name.split("."))}
    named = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", MANUAL.read_text("utf-8")))))
    assert {re.sub(r"-\d+$", "", word) for word in written if not word.isdigit()} <= named


@pytest.mark.parametrize(
    "name",
    ["texts", "head.class_boost", "head.members.0.ridge.bias", "novelty.scale", "record.right"],
)
def test_a_tensor_of_another_shape_is_refused_though_the_checksums_match(bank, name):
    tiny.rewrite(bank, "cold", lambda _, arrays: arrays.update({name: arrays[name][:1]}))
    with pytest.raises(DikiError, match=rf"cold\.safetensors .*{name} (has the shape|differ)"):
        bank.predict(tiny.images("cold"))


def test_a_member_of_a_later_version_is_refused_by_its_kind(bank):
    tiny.rewrite(bank, "cold", lambda header, _: header["head"]["members"][0].update(kind="forest"))
    with pytest.raises(DikiError, match=r"cold\.safetensors .*unknown kind 'forest'"):
        bank.predict(tiny.images("cold"))
