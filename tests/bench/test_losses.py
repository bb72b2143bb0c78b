"""Each method's loss or closed form, against a value that is worked out another way."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from scipy.special import log_softmax, softmax

from diki.bench.methods.base import Candidates
from diki.bench.methods.cil import incremental
from diki.bench.methods.finetune import plain as finetune
from diki.bench.methods.finetune.icarl import herd
from diki.bench.methods.finetune.tunable import distillation
from diki.bench.methods.prompts.components import mixed_rows, new_components
from diki.bench.registry import choose
from diki.data.sources import read_labelled
from diki.model import paper


def soft_cross_entropy(teacher, student):
    return 4 * -(softmax(teacher / 2, 1) * log_softmax(student / 2, 1)).sum(1).mean()


def kd(teacher, student):
    return soft_cross_entropy(teacher, student) + soft_cross_entropy(teacher.T, student.T)


def cross_entropy(logits, targets, smoothing=0.0):
    logs = log_softmax(logits, 1)
    return -((1 - smoothing) * logs[range(len(logs)), targets] + smoothing * logs.mean(1)).mean()


def reference_logits(siglip, pixels, prompts=None, ids=None):
    """The original model's s·f(x)·g(c), by `transformers`."""
    model = transformers.AutoModel.from_pretrained(siglip)
    if ids is None:
        tokenizer = transformers.AutoTokenizer.from_pretrained(siglip)
        ids = torch.tensor(tokenizer(prompts, padding="max_length", max_length=48)["input_ids"])
    with torch.no_grad():
        output = model(input_ids=ids, pixel_values=pixels.permute(0, 3, 1, 2) / 127.5 - 1)
        return (output.logits_per_image - model.logit_bias).numpy()


class Measured(Exception):
    pass


@pytest.fixture
def first_loss(monkeypatch):
    """The mean loss of a method's first step, on the given rows and without augmentation."""

    def measure(method, task, rows):
        def train(optimizer, losses, *_, **__):
            total = 0.0
            for part in losses(0, torch.tensor(rows)):
                part.backward()
                total += part.item()
            raise Measured(total / len(rows))

        with monkeypatch.context() as patch:
            for module in (finetune, incremental, paper):
                patch.setattr(module, "train", train)
            for module in (finetune, incremental):
                patch.setattr(module, "crop_and_flip", lambda pixels, *_, **__: pixels)
            with pytest.raises(Measured) as measured:
                method.learn(task)
        return measured.value.args[0]

    return measure


def ready(bench, name, taught=0, **changes):
    method = bench.method(choose(name, None, changes), 0)
    for stage in range(taught):
        method.learn(task := bench.training_task(stage, method))
        method.taught.append(task)
    return method, bench.training_task(taught, method)


ROWS = [0, 11, 25, 29]


@pytest.mark.parametrize(
    ("name", "smoothing"),
    [
        *((name, 0.2) for name in ("finetune", "upper-bound", "wise-ft", "icarl")),
        *((name, 0.0) for name in ("diki", "coda")),
    ],
)
def test_the_task_loss_starts_as_the_frozen_models_cross_entropy(
    new_bench, siglip, first_loss, name, smoothing
):
    method, task = ready(new_bench(), name)
    logits = reference_logits(siglip, task.images.pixels(ROWS), task.prompts)
    expected = cross_entropy(logits, task.targets[ROWS], smoothing)
    assert first_loss(method, task, ROWS) == pytest.approx(expected, abs=1e-4)


def test_distillation_is_symmetric_soft_cross_entropy_at_temperature_two():
    teacher, student = np.random.default_rng(0).normal(0, 3, (2, 4, 6))
    found = distillation(torch.tensor(teacher), torch.tensor(student))
    assert found.item() == pytest.approx(kd(teacher, student))


@pytest.mark.parametrize("name", ["lwf", "lwf-vr", "zscl-star", "zscl"])
def test_a_distilling_method_adds_kd_on_its_reference_images_and_texts(
    new_bench, siglip, data, first_loss, name
):
    method, task = ready(new_bench(), name, images_per_step=64)  # so a batch is the whole set
    images, texts = task.images, {"prompts": task.prompts}
    if name == "lwf-vr":
        texts = {"ids": method.reference_texts(task).ids}
        assert (texts["ids"][:, :10] != 1).all() and (texts["ids"][:, 10:] == 1).all()
    if name.startswith("zscl"):
        images = method.setup.images(read_labelled(data / "plants/train"))
        texts = {"prompts": ["a photo of a lime.", "a photo of a moss."]}
    references = reference_logits(siglip, images.pixels(range(len(images))), **texts)
    logits = reference_logits(siglip, task.images.pixels(ROWS), task.prompts)
    expected = cross_entropy(logits, task.targets[ROWS], 0.2) + kd(references, references)
    assert first_loss(method, task, ROWS) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("name", ["lwf", "icarl"])
def test_lwf_distils_the_last_model_and_icarl_the_original_on_its_memory(new_bench, siglip, name):
    method, task = ready(new_bench(), name, taught=1, images_per_step=64)
    tokens = method.backbone.tokenize(task.prompts)
    pixels = task.images.pixels(range(30))
    if name == "icarl":
        pixels = method.taught[0].images.pixels(method.state["memory.0"].tolist())
    with torch.no_grad():
        scale, student = method.backbone.scale, method.model.images(pixels)
        teacher = own = (scale * student @ method.model.texts(tokens).T).numpy()
        if name == "icarl":
            teacher = reference_logits(siglip, pixels, task.prompts)
            own = (scale * student @ method.backbone.encode_texts(task.prompts).T).numpy()
    (penalty,) = method.penalties(task)
    (loss := penalty(0)).backward()
    assert loss.item() == pytest.approx(kd(teacher, own), abs=1e-3)
    assert all(tensor.grad is None for tensor in method.model.text.parameters())


def test_zscl_pulls_toward_the_starting_weights_by_their_squared_distance(new_bench):
    method, task = ready(new_bench(), "zscl")
    consolidation = method.penalties(task)[-1]
    with torch.no_grad():
        method.model.image.norm.bias += 0.5
    assert consolidation(0).item() == pytest.approx(32 * 0.25)


@pytest.mark.parametrize(("name", "shift"), [("wise-ft", 0.8 * 5), ("zscl-star", (1 + 3 + 5) / 4)])
def test_weights_are_averaged_as_published(new_bench, monkeypatch, name, shift):
    """Training is replaced by five steps that each add 1 to every weight."""

    def tune(task, penalties, after_step=lambda step: None):
        for step in range(5):
            for tensor in method.model.parameters():
                tensor.data += 1
            after_step(step)

    method, task = ready(new_bench(), name)
    start = copy.deepcopy(method.model.state_dict())
    monkeypatch.setattr(method, "tune", tune)
    method.learn(task)
    torch.testing.assert_close(method.saved("model"), {k: v + shift for k, v in start.items()})


def test_herding_keeps_the_mean_of_its_choice_nearest_to_the_mean_of_all():
    features = F.normalize(torch.randn(20, 5, generator=torch.Generator().manual_seed(0)))
    expected = []
    for _ in range(6):
        rest = [row for row in range(20) if row not in expected]
        gaps = [(features[[*expected, row]].mean(0) - features.mean(0)).norm() for row in rest]
        expected.append(rest[int(np.argmin(gaps))])
    assert herd(features, 6) == expected


def test_icarl_shares_its_memory_between_the_tasks(new_bench):
    method, task = ready(new_bench(), "icarl", taught=1)
    first = method.state["memory.0"].tolist()
    method.learn(task)
    assert len(set(first)) == 8
    assert (method.state["memory.0"].tolist(), len(method.state["memory.1"])) == (first[:4], 4)


def prompted_features(tower, x, prompts, name):
    """Blocks by hand: a prefix's rows share the softmax with the tokens' own."""
    for index, block in enumerate(tower.blocks):
        q, k, v = block.qkv(block.norm1(x)).chunk(3, -1)
        if f"{name}.keys" in prompts:
            k = torch.cat([prompts[f"{name}.keys"][index].expand(len(x), -1, -1), k], 1)
            v = torch.cat([prompts[f"{name}.values"][index].expand(len(x), -1, -1), v], 1)
        heads = zip(q.chunk(4, -1), k.chunk(4, -1), v.chunk(4, -1), strict=True)
        x = x + block.out(torch.cat([(a @ b.mT / 8**0.5).softmax(-1) @ c for a, b, c in heads], -1))
        x = x + block.down(block.up(block.norm2(x)))
    return x


@pytest.mark.parametrize("name", ["l2p", "s-prompts", "dualprompt", "prefix"])
def test_a_prompt_method_has_cross_entropy_and_a_key_loss_if_it_learns_a_key(
    new_bench, first_loss, name
):
    method, task = ready(new_bench(), name)
    image, text, generator = method.backbone.image, method.backbone.text, method.generator()
    prompts = method.new_prompts(generator)
    key = F.normalize(torch.randn(32, generator=generator), dim=0)
    x = image.embed(task.images.pixels(ROWS))
    words = text.embed(method.backbone.tokenize(task.prompts).ids)
    if "image.tokens" in prompts:
        x = torch.cat([prompts["image.tokens"].expand(4, -1, -1), x], 1)
        words[:, 31:47] += prompts["text.tokens"]
    images = F.normalize(image.pool(prompted_features(image, x, prompts, "image")[:, -16:]))
    texts = text.project(text.norm(prompted_features(text, words, prompts, "text")[:, -1]))
    logits = method.backbone.scale * images @ F.normalize(texts).T
    expected = cross_entropy(logits.numpy(), task.targets[ROWS])
    if name in ("l2p", "dualprompt"):
        expected += 1 - (task.images.frozen.embedding[ROWS] @ key).mean().item()
    assert first_loss(method, task, ROWS) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("name", "keys"), [("cil-l2p", 4), ("cil-dualprompt", 1), ("cil-coda", 0)])
def test_an_incremental_loss_is_over_the_current_classes_less_the_keys_cosines(
    new_bench, vit, first_loss, name, keys
):
    method, task = ready(new_bench(backbone=vit), name, taught=1)
    trained = method.to_train(method.generator())
    match = trained.get("pool.match", trained.get("expert.1.match", torch.ones(32)))
    cosines = F.cosine_similarity(task.images.frozen.embedding[ROWS, None], match, dim=2)
    expected = np.log(3) - cosines.topk(keys).values.sum(1).mean().item()  # the new head is zero
    assert first_loss(method, task, ROWS) == pytest.approx(expected, abs=1e-4)


def test_codas_components_are_orthonormal_and_mixed_by_masked_cosines(backbone):
    generator = torch.Generator().manual_seed(0)
    first = new_components(backbone.image, {}, True, generator)
    second = new_components(backbone.image, first, True, generator)
    keys = torch.cat([first["keys"], second["keys"]])[:, 0].flatten(1)
    torch.testing.assert_close(keys @ keys.T, torch.eye(20), atol=1e-5, rtol=0)
    assert not second["values"].any()
    query = torch.randn(backbone.image.features, generator=generator)
    parts = zip(first["mask"][:, 1], first["match"][:, 1], first["keys"][:, 1], strict=True)
    expected = sum(F.cosine_similarity(query * a, k, dim=0) * rows for a, k, rows in parts)
    torch.testing.assert_close(mixed_rows(first, query[None])[1].keys[0], expected)


def test_the_linear_probe_agrees_with_scikit_learn(new_bench):
    from sklearn.linear_model import LogisticRegression

    method, task = ready(new_bench(), "linear-probe", taught=1)
    train, asked = method.taught[0], task.images.frozen.embedding
    reference = LogisticRegression(C=100, tol=1e-8, max_iter=5000)
    reference.fit(train.images.frozen.embedding.double(), train.targets)
    scores = method.scores(task.images, Candidates(train.classes, "{}"))
    assert scores.softmax(1).numpy() == pytest.approx(reference.predict_proba(asked), abs=1e-2)


@pytest.mark.parametrize("name", ["rail", "rail-primal"])
def test_rail_equals_one_ridge_over_all_tasks_fused_with_zero_shot(new_bench, siglip, name):
    from sklearn.kernel_ridge import KernelRidge

    method, task = ready(new_bench(), name, taught=1)
    method.learn(task)
    method.taught.append(task)
    train = torch.cat([each.images.frozen.embedding for each in method.taught]).double()
    wanted = F.one_hot(torch.cat([method.taught[0].targets, 3 + task.targets]))
    reference = KernelRidge(0.001, kernel="rbf", gamma=0.1)
    if name == "rail-primal":
        reference, train = KernelRidge(0.1), (train @ method.state["projection"].double()).relu()
    ridge = reference.fit(train, wanted).predict(train[30:])[:, 3:]
    logits = reference_logits(siglip, task.images.pixels(range(30)), task.prompts)
    expected = 0.2 * softmax(100 * logits / np.exp(3), 1) + 0.8 * ridge
    scores = method.scores(task.images, Candidates(task.classes, task.template))
    assert scores.numpy() == pytest.approx(expected, abs=5e-3)
