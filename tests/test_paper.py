"""The paper's method against its formulas."""

import math

import pytest
import tiny
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from scipy.stats import multivariate_normal

from diki.backbone.block import Block, Rows, Shape
from diki.backbone.branch import side_by_side
from diki.backbone.tower import Tower
from diki.bench.methods.bank.banked import StudySettings
from diki.encode.passes import adapted_pass, frozen_pass
from diki.fit.two_towers import image_text_losses
from diki.paper.gaussian import Gaussian
from diki.paper.task import TEXT_WEIGHTS, interpolated_cosines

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
    gate = Gaussian.fit(train)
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
    assert result.accuracy > 0.9 > 0.7 > result.zero_shot_accuracy
    stored = load_file(empty_bank.path / "tasks/cold.safetensors")
    assert stored["branch.values"].any() and stored["text_branch.values"].any()


def test_diki_warns_when_its_gate_is_shut_and_then_answers_as_zero_shot(empty_bank):
    labels, images = list(tiny.DOMAINS["warm"]), tiny.images("warm")
    before = empty_bank.predict(images, labels=labels)
    report = empty_bank.learn(tiny.pairs("warm", 5), task="warm", method="diki", epochs=1)
    assert any("gate is shut" in warning for warning in report.warnings)
    tiny.assert_same_answers(empty_bank.predict(images, labels=labels), before)
