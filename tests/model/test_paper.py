"""The paper's method against its formulas."""

import math

import pytest
import tiny
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from scipy.stats import multivariate_normal

from diki.backbone.encoder import Encoder, adapted_pass, frozen_pass
from diki.backbone.tower import Block, Rows, Shape, Tower, side_by_side
from diki.bench.methods.bank.banked import StudySettings
from diki.model import training
from diki.model.gate import GaussianGate
from diki.model.paper import TEXT_WEIGHTS, image_text_losses, interpolated_cosines, train_two_towers
from diki.model.pictures import Pictures
from diki.model.training import Split

PIXELS = torch.randint(256, (3, 32, 32, 3), generator=torch.Generator().manual_seed(0)).byte()


def new_branch(tower, seed=0, **changes):
    generator = torch.Generator().manual_seed(seed)
    return StudySettings.of("diki", **changes).new_branch(tower, generator)


def by_the_formula(block, x, keys, values, gate):
    """O = softmax(QKᵀ/√d + mask)·V + w·softmax(QK_rᵀ/√d)·V_r, one head at a time."""
    q, k, v = F.linear(block.norm1(x), block.qkv.weight, block.qkv.bias).chunk(3, -1)
    mask = torch.full((len(x), len(x)), -math.inf).triu(1) if block.causal else 0
    heads = []
    for part in torch.arange(x.shape[1]).chunk(block.heads):
        own = (q[:, part] @ k[:, part].T / len(part) ** 0.5 + mask).softmax(1) @ v[:, part]
        residual = (q[:, part] @ keys[:, part].T / len(part) ** 0.5).softmax(1) @ values[:, part]
        heads.append(own + gate * residual)
    x = x + block.out(torch.cat(heads, 1))
    return x + block.down(block.up(block.norm2(x)))


@pytest.mark.parametrize("causal", [False, True])
def test_the_block_computes_residual_attention(causal):
    torch.manual_seed(0)
    block = Block(Shape(12, 1, 3, 20, "gelu", 1e-5), causal)
    for weight in block.parameters():
        torch.nn.init.normal_(weight, std=0.4)
    x, keys, values = torch.randn(5, 12), torch.randn(4, 12), torch.randn(4, 12)
    found = block(x[None], Rows(keys, 0.3 * values))[0]
    torch.testing.assert_close(found, by_the_formula(block, x, keys, values, 0.3))


def test_a_new_branch_is_the_identity(backbone):
    branch = new_branch(backbone.image)
    assert 0.9 < branch.keys.abs().max() <= 1
    frozen = frozen_pass(backbone.image, PIXELS).embedding
    torch.testing.assert_close(adapted_pass(backbone.image, PIXELS, branch.rows()), frozen)
    texts = backbone.encode_texts(["cat"], new_branch(backbone.text).rows())
    torch.testing.assert_close(texts, backbone.encode_texts(["cat"]))


def test_gate_zero_is_the_frozen_model(backbone):
    branch = new_branch(backbone.image, value_bound=1.0)
    frozen = frozen_pass(backbone.image, PIXELS).embedding
    torch.testing.assert_close(adapted_pass(backbone.image, PIXELS, branch.rows(0.0)), frozen)
    assert (adapted_pass(backbone.image, PIXELS, branch.rows(1.0)) - frozen).abs().max() > 0.01


def test_from_zero_keys_and_values_the_keys_never_move_and_the_values_stay_equal(backbone):
    branch = new_branch(backbone.image, key_bound=0.0)
    optimizer = torch.optim.SGD(branch.parameters, 0.5)
    for _ in range(3):
        optimizer.zero_grad()
        adapted_pass(backbone.image, PIXELS, branch.rows())[:, 0].sum().backward()
        optimizer.step()
    assert branch.keys.abs().max() < 1e-6
    assert branch.values.abs().max() > 1e-3
    torch.testing.assert_close(branch.values, branch.values[:, :1].expand_as(branch.values))


def test_a_task_has_163840_trained_numbers_at_the_papers_shapes():
    towers = [Tower(Shape(width, 12, 8, 4, "gelu", 1e-5), 1, False) for width in (768, 512)]
    assert sum(t.numel() for tower in towers for t in new_branch(tower).parameters) == 163_840


def test_each_image_of_a_batch_can_have_its_own_branch_and_gate(backbone):
    branches = [new_branch(backbone.image, seed, value_bound=1.0) for seed in range(3)]
    gates = [1.0, 0.5, 0.0]
    together = adapted_pass(backbone.image, PIXELS, side_by_side(branches, gates))
    for row, (branch, gate) in enumerate(zip(branches, gates, strict=True)):
        alone = adapted_pass(backbone.image, PIXELS[[row]], branch.rows(gate))
        torch.testing.assert_close(together[[row]], alone)


def test_the_gate_is_the_sigmoid_of_a_gaussian_log_density():
    torch.manual_seed(0)
    train, asked = F.normalize(torch.randn(200, 6) + 2), F.normalize(torch.randn(4, 6) + 2)
    covariance = train.double().T.cov() + 1e-7 * torch.eye(6)
    expected = multivariate_normal(train.double().mean(0), covariance).logpdf(asked)
    gate = GaussianGate.of(train)
    assert gate.log_density(asked).tolist() == pytest.approx(expected, abs=1e-2)
    assert gate.weight(torch.tensor([6.0, 12.0])).tolist() == pytest.approx([0.5, 0.7311], abs=1e-4)


def test_text_features_are_interpolated_between_the_stored_gate_values():
    torch.manual_seed(0)
    texts, image = F.normalize(torch.randn(5, 2, 7), dim=2), F.normalize(torch.randn(1, 7))
    between = F.normalize(0.6 * texts[2] + 0.4 * texts[3])
    found = interpolated_cosines(image, texts, TEXT_WEIGHTS, torch.tensor([0.6]))
    torch.testing.assert_close(found, image @ between.T)


def test_the_texts_gradient_collects_over_the_batches_of_a_step():
    torch.manual_seed(0)
    images, targets = torch.randn(6, 4), torch.arange(6) % 3
    weights = torch.randn(3, 4, requires_grad=True)
    whole = F.cross_entropy(5 * images @ weights.tanh().T, targets, reduction="sum")
    (expected,) = torch.autograd.grad(whole, weights)
    for loss in image_text_losses(
        weights.tanh(), zip(images.split(4), targets.split(4), strict=True), 5
    ):
        loss.backward()
    torch.testing.assert_close(weights.grad, expected)


def test_diki_learns_in_both_towers(empty_bank):
    options = {"method": "diki", "images_per_step": 8}
    empty_bank.learn(tiny.pairs("cold", 20), task="cold", **options)
    result = empty_bank.evaluate(tiny.pairs("cold", seed=1), task="cold")
    assert result.accuracy > 0.8 > 0.7 > result.zero_shot_accuracy
    stored = load_file(empty_bank.path / "tasks/cold.safetensors")
    assert all(stored[f"head.members.0.{it}_branch.values"].any() for it in ("image", "text"))


def test_diki_learns_from_fewer_images_than_features_and_leaves_other_domains_alone(empty_bank):
    labels, foreign = list(tiny.DOMAINS["warm"]), tiny.images("warm")
    before = empty_bank.predict(foreign, labels=labels)
    empty_bank.learn(tiny.pairs("cold", 8), task="cold", method="diki")
    result = empty_bank.evaluate(tiny.pairs("cold", seed=1))
    assert result.accuracy > result.zero_shot_accuracy + 0.15
    after = empty_bank.predict(foreign, labels=labels)
    assert not any(found.familiar for found in after)
    assert [found.label for found in after] == [found.label for found in before]


def cloud(images, seed, centre=0):
    """Unit vectors of 64 features, which vary along some more than along others."""
    noise = torch.randn(images, 64, generator=torch.Generator().manual_seed(seed))
    return F.normalize(torch.eye(64)[centre] + noise * torch.linspace(0.1, 0.01, 64))


@pytest.mark.parametrize("images", [30, 70, 2000])
def test_the_fitted_gate_opens_for_new_images_of_the_task_alone(images):
    gate = GaussianGate.fit(cloud(images, 0), torch.arange(images))
    own, foreign = (gate.weight(gate.log_density(cloud(500, 1, centre))) for centre in (0, 9))
    assert (own >= gate.familiar_weight).float().mean() > 0.85
    assert foreign.max() < 0.01
    assert (gate.scale is None) == (images == 2000)  # with enough images, it is the paper's


def test_copies_do_not_narrow_the_fitted_gate():
    pictures = torch.arange(40).repeat_interleave(3)
    gate = GaussianGate.fit(cloud(40, 0)[pictures], pictures)
    assert (
        gate.weight(gate.log_density(cloud(500, 1))) >= gate.familiar_weight
    ).float().mean() > 0.85


@pytest.mark.parametrize("rows", [[0, 1], [0, 0]])
def test_two_images_give_a_gate_that_lets_them_in(rows):
    gate = GaussianGate.fit(cloud(2, 0)[rows], torch.tensor(rows))
    assert (gate.weight(gate.log_density(cloud(2, 0)[rows])) >= gate.familiar_weight).all()


def test_a_step_is_cut_short_unless_the_rate_was_given(empty_bank, monkeypatch):
    of = training.Settings.of

    def short(method, **given):
        return of(method, **given, longest_step=None if given["learning_rate"] else 0.1)

    monkeypatch.setattr(training.Settings, "of", short)

    def length(**options):
        one_step = {"epochs": 1, "images_per_step": 99, "replace": True}
        empty_bank.learn(tiny.pairs("cold"), task="t", method="diki", **one_step, **options)
        stored = load_file(empty_bank.path / "tasks/t.safetensors")
        return float(
            torch.cat(
                [stored[f"head.members.0.{it}_branch.values"] for it in ("image", "text")]
            ).norm()
        )

    assert length() == pytest.approx(0.1, rel=1e-3)
    assert length(learning_rate=5) == pytest.approx(5 * length(learning_rate=1), rel=1e-3)
    assert length(learning_rate=5) > 1.5 * length()


def test_of_epochs_that_tie_the_first_is_kept(backbone):
    rows = torch.arange(2)
    examples = tiny.examples_of(torch.eye(2), rows)
    split = Split(Pictures(Encoder(backbone)), examples, rows, held_out=examples)
    lean, seen = torch.ones(1, requires_grad=True), []

    def images(of, rows, step):
        if step is None:
            seen.append(lean.item())
        return 0.01 * lean * torch.eye(2)[rows]  # both are right at every epoch

    optimizer = torch.optim.SGD([lean], 1.0)
    train_two_towers(
        split, optimizer, [rows] * 3, epochs=3, images=images, texts=lambda: torch.eye(2)
    )
    assert lean.item() == seen[0] < seen[-1]


def test_a_task_with_the_authors_shut_gate_keeps_its_images_beside_a_new_one(
    empty_bank, monkeypatch
):
    with monkeypatch.context() as patched:
        patched.setattr(GaussianGate, "fit", lambda rows, _: GaussianGate.of(rows))
        empty_bank.learn(tiny.pairs("warm", 5), task="warm", method="diki", epochs=1)
    before = empty_bank.predict(tiny.images("warm"))
    empty_bank.learn(tiny.pairs("cold", 8), task="cold", method="diki", epochs=1)
    after = empty_bank.predict(tiny.images("warm"))
    assert not any(found.familiar for found in before)
    assert [(each.task, each.label) for each in after] == [(e.task, e.label) for e in before]
    familiar = [found for found in empty_bank.predict(tiny.images("cold")) if found.familiar]
    assert len(familiar) > 6 and {found.task for found in familiar} == {"cold"}
