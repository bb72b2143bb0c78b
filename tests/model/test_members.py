"""What the head asks of a member, and what a new one gets for that."""

from dataclasses import dataclass

import numpy as np
import pytest
import tiny
import torch
import torch.nn.functional as F
from torch import Tensor

from diki import Bank
from diki.backbone.encoder import EMBEDDING, Encoder
from diki.data.sources import read_labelled
from diki.model import head
from diki.model.learn import learn_task
from diki.model.member import Member
from diki.model.training import Settings

TRAIN, IMAGES = tiny.pairs("warm"), tiny.images("warm")


@dataclass(frozen=True, eq=False)
class NextClass(Member):
    """A whole member. It votes for the class after the nearest mean, so that its say shows."""

    kind = "next-class"
    votes = 20.0

    means: Tensor

    @classmethod
    def fit(cls, examples, backbone):
        def fitted(rows):
            x, targets = examples.features.embedding[rows].float(), examples.targets[rows]
            return cls(F.normalize(F.one_hot(targets).float().T @ x))

        def left_out(rows, groups):
            pairs = zip(rows.tolist(), groups, strict=True)
            return torch.cat(
                [fitted(examples.groups != its)(examples.features[[row]]) for row, its in pairs]
            )

        return fitted(slice(None)), left_out

    @property
    def parts(self):
        return [EMBEDDING]

    def __call__(self, features):
        nearest = (features.embedding.float() @ self.means.T).argmax(1)
        return F.one_hot(nearest, len(self.means)).float().roll(1, 1)


def test_a_listed_member_is_fitted_judged_stored_updated_and_asked(empty_bank, monkeypatch):
    monkeypatch.setattr(head, "MEMBERS", (*head.MEMBERS, NextClass))
    report = empty_bank.learn(TRAIN, task="t")
    assert (report.classes, report.accuracy) == (["orange", "pink", "red"], 0)
    bank = Bank.open(empty_bank.path, **tiny.FP32)
    after = ["orange"] * 4 + ["pink"] * 4 + ["red"] * 4  # the images are red, orange and pink
    assert [found.label for found in bank.predict(IMAGES)] == after
    assert bank.update("t", drop="pink").accuracy == 0
    assert bank.explain(IMAGES[0])[0].prediction.label == "orange"
    members = tiny.stored(bank, "t")[0]["head"]["members"]
    assert [member["kind"] for member in members] == ["ridge", "tuned", "next-class"]


@pytest.mark.parametrize("kind", head.MEMBERS)
def test_a_members_left_out_answer_never_rests_on_that_examples_label(backbone, kind):
    """Labels are drawn by chance, so only a member that has seen one can know it."""
    labels = np.random.default_rng(0).permutation(["a", "b"] * 40).tolist()
    noise = [(tiny.picture((90, 90, 90), seed), label) for seed, label in enumerate(labels)]
    settings = Settings.of("diki-plus", epochs=1)
    examples = learn_task(Encoder(backbone), read_labelled(noise), None, settings).examples
    member, left_out = kind.fit(examples, backbone)
    scores = left_out(torch.arange(len(examples)), examples.groups)
    answered, own = ~scores.isnan().any(1), F.one_hot(examples.targets).bool()
    assert scores.shape == (80, 2) and answered.sum() >= 14
    fitted = member(examples.features.to(torch.float32))
    assert (scores[own] < fitted[own])[answered].float().mean() > 0.9
    if member.branch:
        assert answered.equal(~torch.isin(examples.digests, examples.tuning.digests))


def test_a_member_with_no_answer_has_no_say_in_that_row():
    examples = tiny.examples_of(torch.zeros(4, 2), torch.tensor([0, 0, 1, 1]))
    first, second = torch.ones(4, 2), torch.tensor([[4.0] * 2, [torch.nan] * 2] * 2)
    members = [lambda rows, _: first[rows], lambda rows, _: second[rows]]
    found = head.leave_out(examples, members, [2 / 3, 1 / 3], torch.ones(2))
    assert found.scores[:, 0].tolist() == pytest.approx([2, 1, 2, 1])
    assert found.partial.tolist() == [False, True, False, True]
