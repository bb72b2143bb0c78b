"""Banks of every released format still open and give their answers. Never rewrite these files.

`bank-1-mixed` reaches every path of answering: two tasks that contest an image, tasks of all three
methods side by side, and taught labels among untaught ones.
"""

import json
from pathlib import Path

import numpy as np
import pytest
import tiny
from huggingface_hub import constants
from PIL import Image

from diki import Bank

FORMATS = Path(__file__).parent / "formats"
STRIP = np.asarray(Image.open(FORMATS / "strip.png")).reshape(-1, 40, 40, 3)
IMAGES = {"1": FORMATS / "images", "1-mixed": STRIP}


@pytest.fixture(autouse=True)
def stored_backbone(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(FORMATS / "hub"))


@pytest.mark.parametrize("name", IMAGES)
def test_a_stored_bank_gives_its_stored_answers(name):
    bank = Bank.open(FORMATS / f"bank-{name}", **tiny.FP32)
    assert {task.method for task in bank.tasks()} == {"diki", "diki-plus", "ridge"}
    for case in json.loads((FORMATS / f"answers-{name}.json").read_text()):
        predictions = bank.predict(IMAGES[name], **case["hint"])
        for found, (task, label, familiar, *scores) in zip(
            predictions, case["answers"], strict=True
        ):
            assert (found.task, found.label, found.familiar) == (task, label, familiar)
            best = [entry.score for entry in found.top[: len(scores)]]
            assert best == pytest.approx(scores, abs=1e-3)
