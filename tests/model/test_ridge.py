"""The ridge and its left-out answers, against scikit-learn's."""

import pytest
import torch
import torch.nn.functional as F
from sklearn.linear_model import Ridge
from sklearn.utils.class_weight import compute_sample_weight

from diki.backbone.encoder import EMBEDDING, Features
from diki.model.ridge import PENALTY, Solve

both_forms = pytest.mark.parametrize("images", [14, 60], ids=["dual", "primal"])


def solved(images):
    """A lopsided set with a guess: the solve, its scaled inputs, what it fits, and the weights."""
    torch.manual_seed(0)
    x, targets = torch.randn(images, 20), (torch.arange(images) % 4).clamp(max=2)
    guess = torch.rand(images, 3)
    solve = Solve(Features({EMBEDDING: x}), {EMBEDDING: 1.0}, targets, 3, guess.__getitem__)
    return solve, x, F.one_hot(targets) - guess, guess, compute_sample_weight("balanced", targets)


@both_forms
def test_the_ridge_weighs_each_class_the_same(images):
    solve, x, wanted, _, weights = solved(images)
    scaled = x * solve.ridge.scale
    expected = Ridge(PENALTY).fit(scaled, wanted, weights).predict(scaled)
    assert solve.ridge(Features({EMBEDDING: x})).numpy() == pytest.approx(expected, abs=5e-3)


@both_forms
def test_left_out_scores_are_those_of_a_fit_without_the_group(images):
    solve, x, wanted, guess, weights = solved(images)
    scaled = x * solve.ridge.scale
    rows, groups = torch.tensor([9, 2, 5, 0, 13, 7, 1]), torch.tensor([4, 1, 4, 0, 4, 1, 2])
    found = solve.left_out(rows, groups)
    for group in groups.unique():
        left = rows[groups == group]
        rest = ~torch.isin(torch.arange(images), left)
        fit = Ridge(PENALTY).fit(scaled[rest], wanted[rest], weights[rest])
        expected = fit.predict(scaled[left]) + guess[left].numpy()
        assert found[groups == group].numpy() == pytest.approx(expected, abs=1e-3)
