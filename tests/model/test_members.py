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
from diki.model.inspection import survey
from diki.model.learn import learn_task
from diki.model.member import Member
from diki.model.patches import SpotMember
from diki.model.pictures import Pictures
from diki.model.ridge import PENALTY
from diki.model.training import Settings

TRAIN, IMAGES = tiny.pairs("warm"), tiny.images("warm")


@dataclass(frozen=True, eq=False)
class NearestMean(Member):
    """A whole member."""

    kind = "nearest-mean"

    means: Tensor

    @classmethod
    def fit(cls, examples, backbone, penalty):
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
        return F.one_hot(nearest, len(self.means)).float()


def test_a_listed_member_is_fitted_judged_stored_updated_and_asked(empty_bank, monkeypatch):
    monkeypatch.setattr(head, "MEMBERS", (*head.MEMBERS, NearestMean))
    assert empty_bank.learn(TRAIN, task="t").accuracy == 1
    bank = Bank.open(empty_bank.path, **tiny.FP32)
    assert bank.update("t", drop="pink").accuracy == 1
    assert bank.explain(IMAGES[0])[0].prediction.label == "red"
    stored = tiny.stored(bank, "t")[0]["head"]
    assert [member["kind"] for member in stored["members"]] == ["ridge", "tuned", "nearest-mean"]
    assert stored["weights"][2] > 0.2
    before = bank.predict_proba(IMAGES[0])
    tiny.rewrite(bank, "t", lambda _, arrays: arrays["head.members.2.means"].__imul__(-1))
    assert bank.predict_proba(IMAGES[0]).max() < before.max() - 0.01


@pytest.mark.parametrize(
    ("noise", "least", "most"), [(0.1, 0.85, 1), (0.3, 0.4, 0.6), (1, 0, 0.15)]
)
def test_a_members_weight_follows_its_left_out_answers(noise, least, most):
    """Of two unbiased guesses, the best mix weighs each by the inverse of its variance."""
    generator, targets = torch.Generator().manual_seed(0), torch.arange(600) % 3
    errors = torch.randn(600, 2, 3, generator=generator) * torch.tensor([0.3, noise])[:, None]
    rows = torch.arange(600)
    left_out = head.LeftOut(rows, F.one_hot(targets)[:, None] + errors, rows >= 0)
    weights = head.fit_weights(tiny.examples_of(torch.zeros(600, 2), targets), left_out, 2)
    assert least <= weights[1] <= most and sum(weights) == pytest.approx(1)


@pytest.mark.parametrize("kind", head.MEMBERS)
def test_a_members_left_out_answer_never_rests_on_that_examples_label(backbone, kind):
    """Labels are drawn by chance, so only a member that has seen one can know it."""
    labels = np.random.default_rng(0).permutation(["a", "b"] * 40).tolist()
    noise = [(tiny.picture((90, 90, 90), seed), label) for seed, label in enumerate(labels)]
    settings = Settings.of("diki-plus", epochs=10, good="a" if kind is SpotMember else False)
    examples = learn_task(
        Pictures(Encoder(backbone)), read_labelled(noise), None, settings
    ).examples
    if surveyed := survey(examples, examples.head_shares(backbone.depth)):
        examples = surveyed.examples
    member, left_out = kind.fit(examples, backbone, PENALTY)
    scores = left_out(torch.arange(len(examples)), examples.groups)
    own = F.one_hot(examples.targets).bool()
    assert scores.shape == (80, 2) and not scores.isnan().any()
    fitted = member(examples.features.to(torch.float32))
    assert (scores[own] < fitted[own]).float().mean() > 0.8
    assert (scores.argmax(1) == examples.targets).float().mean() < 0.68


def test_a_member_with_no_answer_has_no_say_in_that_row():
    examples = tiny.examples_of(torch.zeros(4, 2), torch.tensor([0, 0, 1, 1]))
    first, second = torch.ones(4, 2), torch.tensor([[4.0] * 2, [torch.nan] * 2] * 2)
    members = [lambda rows, _: first[rows], lambda rows, _: second[rows]]
    found = head.leave_out(examples, members, torch.ones(2))
    assert found.scores([2 / 3, 1 / 3])[:, 0].tolist() == pytest.approx([2, 1, 2, 1])
    assert found.partial.tolist() == [False, True, False, True]
