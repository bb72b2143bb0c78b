"""Work is done once: in an answer, in a `learn`, and for a new branch."""

import gc
import weakref
from collections import Counter

import pytest
import tiny
from serving import Teacher, served

from diki.backbone import encoder
from diki.model import groups
from diki.model.gate import GaussianGate, NeighbourGate
from diki.model.novelty import Novelty
from diki.model.pictures import Pictures
from diki.model.ridge import RidgeMember

GREYS = [(tiny.picture((200,) * 3, seed), "grey") for seed in range(8)]


@pytest.fixture
def calls(monkeypatch):
    """`calls.watch(owner, name)` counts the calls of that function, under the owner's name."""
    counts = Counter()

    def watch(owner, name):
        original = getattr(owner, name)

        def counted(*given, **options):
            counts[owner.__name__] += 1
            return original(*given, **options)

        monkeypatch.setattr(owner, name, counted)

    counts.watch = watch
    return counts


@pytest.mark.parametrize(
    ("data", "method", "expected"),
    [
        (tiny.pairs("warm"), "diki-plus", {"NeighbourGate": 1, "RidgeMember": 1, "Novelty": 1}),
        (GREYS, "ridge", {"NeighbourGate": 1, "RidgeMember": 1, "Novelty": 1}),
        (tiny.pairs("warm"), "diki", {"GaussianGate": 1, "Novelty": 1}),
    ],
)
@pytest.mark.parametrize("hint", [{}, {"task": "t"}])
def test_each_component_runs_once_for_a_batch(empty_bank, calls, data, method, expected, hint):
    empty_bank.learn(data, task="t", method=method, epochs=1, good=False)
    for component in (NeighbourGate, GaussianGate, RidgeMember, Novelty):
        calls.watch(component, "__call__")
    empty_bank.predict([image for image, _ in data[:6]], **hint)
    assert calls == expected


@pytest.mark.parametrize("method", ["diki-plus", "ridge", "diki"])
def test_a_learn_looks_for_copies_once(empty_bank, calls, method):
    calls.watch(groups, "find_copies")
    empty_bank.learn(tiny.pairs("warm"), task="t", method=method, epochs=1)
    assert calls == {"diki.model.groups": 1}


def test_an_update_lets_go_of_its_pictures_when_it_returns(bank, monkeypatch):
    made, original = [], Pictures.__init__

    def noted(self, *given):
        made.append(weakref.ref(self))
        original(self, *given)

    monkeypatch.setattr(Pictures, "__init__", noted)
    gc.disable()
    try:
        bank.update("warm", tiny.pairs("plants"))
        assert [each() for each in made] == [None]
    finally:
        gc.enable()


def test_a_new_branch_takes_no_frozen_pass(bank, calls):
    with served(bank, teach=True) as client:
        teacher = Teacher(client, "cold")
        calls.watch(encoder, "frozen_pass")
        teacher.post("/training")
        assert teacher.trained()["state"] == "finished"
    assert [task.method for task in bank.tasks()] == ["diki-plus", "diki-plus"]
    assert not calls
    bank.embed(tiny.images("cold", 1))
    assert calls
