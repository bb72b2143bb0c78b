"""Banks of every released format still open and give their answers. Never rewrite these files."""

import json
from pathlib import Path

import pytest
import tiny
from huggingface_hub import constants

from diki import Bank
from diki.store.header import FORMAT

FORMATS = Path(__file__).parent / "formats"


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_a_stored_bank_gives_its_stored_answers(version, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(FORMATS / "hub"))
    bank = Bank.open(FORMATS / f"bank-{version}", **tiny.FP32)
    assert {task.method for task in bank.tasks()} == {"diki", "diki-plus", "ridge"}
    for case in json.loads((FORMATS / f"answers-{version}.json").read_text()):
        found = bank.predict(FORMATS / "images", **case["hint"])
        assert [[f.task, f.label, f.familiar] for f in found] == [a[:3] for a in case["answers"]]
        assert [f.score for f in found] == pytest.approx([a[3] for a in case["answers"]], abs=1e-3)
