"""Tiny real models, saved as `transformers` saves them, and drawn images to teach them."""

import json
import string
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from safetensors import safe_open
from safetensors.numpy import save_file

from diki.backbone.encoder import EMBEDDING, Features
from diki.backbone.int8 import can_quantise
from diki.model import folds, learn
from diki.model.examples import Classes, Examples
from diki.store.contents import checksums

FORMATS = Path(__file__).parent / "formats"
SHARED = Path(__file__).parents[2] / "shared" / "data"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="the real images are not here")

needs_int8 = pytest.mark.skipif(not can_quantise(), reason="this torch has no 8-bit products")

FP32 = {"device": "cpu", "precision": "fp32"}
SIZE = 32
TOWER = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
}
VISION = TOWER | {"image_size": SIZE, "patch_size": 8}
DOMAINS = {
    "warm": {"red": (220, 30, 30), "orange": (240, 150, 20), "pink": (250, 130, 190)},
    "cold": {"blue": (20, 40, 220), "teal": (10, 160, 160), "navy": (10, 10, 80)},
    "plants": {"lime": (130, 250, 40), "moss": (40, 110, 20)},
}


def save_siglip(folder, seed=0, size=SIZE, width=32):
    from tokenizers import Regex, Tokenizer, models, normalizers, processors
    from transformers import PreTrainedTokenizerFast, SiglipConfig, SiglipModel

    pieces = ["<unk>", "</s>", " ", *string.ascii_lowercase, *string.digits]
    characters = Tokenizer(models.BPE({p: i for i, p in enumerate(pieces)}, [], unk_token="<unk>"))
    characters.normalizer = normalizers.Replace(Regex("[[:punct:]+=<>]"), "")  # as SigLIP's does
    characters.post_processor = processors.TemplateProcessing("$A </s>", None, [("</s>", 1)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=characters, pad_token="</s>")
    tokenizer.save_pretrained(folder)
    text = TOWER | {"hidden_size": width, "vocab_size": len(pieces), "max_position_embeddings": 48}
    text |= {"bos_token_id": None, "eos_token_id": 1}
    vision = VISION | {"hidden_size": width, "image_size": size, "patch_size": size // 4}
    _save(SiglipModel, SiglipConfig(text_config=text, vision_config=vision), folder, seed)
    _save_processor("SiglipImageProcessor", folder, size={"height": size, "width": size})
    return folder


def save_clip(folder, seed=0):
    from tokenizers.pre_tokenizers import ByteLevel
    from transformers import CLIPConfig, CLIPModel, CLIPTokenizer

    alphabet = sorted(ByteLevel.alphabet())
    pieces = [*alphabet, *(f"{c}</w>" for c in alphabet), "<|startoftext|>", "<|endoftext|>"]
    CLIPTokenizer(vocab={p: i for i, p in enumerate(pieces)}, merges=[]).save_pretrained(folder)
    end = len(pieces) - 1
    text = TOWER | {"hidden_size": 24, "vocab_size": len(pieces), "max_position_embeddings": 77}
    text |= {"bos_token_id": end - 1, "eos_token_id": end, "pad_token_id": end}
    config = CLIPConfig(text_config=text, vision_config=VISION, projection_dim=16)
    _save(CLIPModel, config, folder, seed)
    _save_processor("CLIPImageProcessor", folder, size={"shortest_edge": SIZE}, crop_size=SIZE)
    return folder


def save_vit(folder, seed=0):
    from transformers import ViTConfig, ViTForImageClassification

    _save(ViTForImageClassification, ViTConfig(**VISION), folder, seed)
    _save_processor("ViTImageProcessor", folder, size={"height": SIZE, "width": SIZE})
    return folder


def save_dinov2(folder, seed=0, model_class="Dinov2Model"):
    """As the real one, it was trained on larger images than its processor makes."""
    import transformers

    tower = {key: value for key, value in TOWER.items() if key != "intermediate_size"}
    model_class = getattr(transformers, model_class)
    config = model_class.config_class(**tower, mlp_ratio=2, image_size=56, patch_size=8)
    _save(model_class, config, folder, seed)
    _save_processor("BitImageProcessor", folder, size={"shortest_edge": 36}, crop_size=SIZE)
    return folder


def _save(model_class, config, folder, seed):
    """No weight keeps a neutral starting value, so one that is mapped wrongly shows."""
    model = model_class(config)
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            noise = torch.randn(weight.shape, generator=generator)
            if name == "logit_scale":
                weight.fill_(3.0)
            elif name.endswith("lambda1"):
                weight.copy_(0.7 + 0.2 * noise)
            elif weight.ndim > 1:
                weight.copy_(noise * weight[0].numel() ** -0.5)
            else:
                weight.copy_(0.05 * noise + ("norm" in name and name.endswith("weight")))
    model.save_pretrained(folder)


def _save_processor(name, folder, **settings):
    import transformers

    getattr(transformers, f"{name}Pil")(**settings).save_pretrained(folder)


def picture(colour, seed, size=40):
    """A noisy field of about that colour, with a few dark and light spots."""
    draw = np.random.default_rng([seed, *colour])
    pixels = np.array(colour) + draw.normal(0, 8, 3) + draw.normal(0, 10, (size, size, 3))
    image = Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
    for x, y, shade in draw.integers(0, (size - 6, size - 6, 255), (3, 3)).tolist():
        ImageDraw.Draw(image).ellipse((x, y, x + 6, y + 6), fill=(shade,) * 3)
    return image


def pairs(domain, count=10, seed=0):
    colours = DOMAINS[domain].items()
    return [(picture(rgb, 1000 * seed + i), name) for name, rgb in colours for i in range(count)]


def stripes(count=30, seed=0):
    """Lines across or down, on any colour. Tiny models tell them apart well only once trained."""
    draw, found = np.random.default_rng(seed), []
    for name in ("down", "across") * count:
        base = draw.uniform(60, 190, 3)
        wave = 25 * np.sin(np.arange(SIZE) * np.pi / 4 + draw.uniform(0, 6.3))
        wave = wave[:, None, None] if name == "across" else wave[None, :, None]
        pixels = base + wave + draw.normal(0, 8, (SIZE, SIZE, 3))
        found.append((Image.fromarray(pixels.clip(0, 255).astype(np.uint8)), name))
    return found


def part(seed, defect=None, size=(120, 60), at=(84, 22)):
    """A wide frame of a grey part on a belt. A defect is 10 pixels a side, from `at` on."""
    draw = np.random.default_rng([seed, 7])
    pixels = np.array([60, 70, 80]) + draw.normal(0, 3, (*size[::-1], 3)) + draw.normal(0, 2)
    pixels[10:-10, 10:-10] += 80
    if defect:
        colour = {"dent": (20, 20, 20), "rust": (200, 90, 20), "paint": (30, 220, 240)}[defect]
        pixels[at[1] : at[1] + 10, at[0] : at[0] + 10] = colour
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def parts(good=20, each=6, kinds=("dent", "rust")):
    """Good frames, and defective ones with the defect in various places."""
    found = [(part(seed), "good") for seed in range(good)]
    for kind in kinds:
        found += [
            (part(100 + n, kind, at=(14 + 13 * n % 84, 14 + 7 * n % 24)), kind) for n in range(each)
        ]
    return found


def thermal(shape, seed, background=29_460):
    """A 16-bit frame with a spot or a streak that is 200 counts warmer than the rest."""
    draw = np.random.default_rng([seed, len(shape)])
    values = background + draw.integers(13, size=(40, 40))
    top, left = draw.integers(4, 20, 2)
    height, width = {"spot": (12, 12), "streak": (3, 20)}[shape]
    values[top : top + height, left : left + width] = background + 200
    return Image.fromarray(values.astype(np.uint16))


def thermal_pairs(count=6, seed=0):
    shapes = ("spot", "streak")
    return [(thermal(shape, 100 * seed + n), shape) for shape in shapes for n in range(count)]


def images(domain, count=4, seed=1):
    return [image for image, _ in pairs(domain, count, seed)]


def write_folders(root, labelled):
    for number, (image, name) in enumerate(labelled):
        (root / name).mkdir(parents=True, exist_ok=True)
        image.save(root / name / f"{number:03}.png")
    return root


@contextmanager
def always_trained():
    """Colours leave training nothing to gain. With this, a branch is trained briefly, and kept."""
    with (
        patch.multiple(learn, NEARLY_ALWAYS=2, helps=lambda *_: True),
        patch.object(folds, "_MOST_EPOCHS", 2),
    ):
        yield


SHIPPED = [(learn, "NEARLY_ALWAYS"), (learn, "helps"), (folds, "_MOST_EPOCHS")]
SHIPPED = [(module, name, getattr(module, name)) for module, name in SHIPPED]


def assert_same_answers(found, expected, tolerance=1e-3):
    assert len(found) == len(expected) > 0
    for one, other in zip(found, expected, strict=True):
        assert (one.error, other.error) == (None, None)
        assert (one.task, one.label, one.familiar) == (other.task, other.label, other.familiar)
        assert one.score == pytest.approx(other.score, abs=tolerance)


def rewrite(bank, task, edit, *, sign=True):
    """Change a stored task by `edit(header, arrays)`. With `sign`, its checksums follow."""
    file = bank.path / "tasks" / f"{task}.safetensors"
    header, arrays = stored(bank, task)
    edit(header, arrays)
    if sign:
        header["checksums"] = checksums(header, arrays)
    file.unlink()
    save_file(arrays, file, {"diki": json.dumps(header)})


def holds(content, text):
    return any(str(text).encode(encoding) in content for encoding in ("utf-8", "utf-32-le"))


def files_with(bank, text):
    files = filter(Path.is_file, bank.path.rglob("*"))
    return {file.parent.name for file in files if holds(file.read_bytes(), text)}


def examples_of(embeddings, targets, texts=None, **known):
    """Examples with those features and classes, for the components that need no backbone."""
    count = int(targets.max()) + 1
    texts = torch.zeros(count, embeddings.shape[1]) if texts is None else texts
    classes = replace(Classes.named(map(str, range(count))), texts=texts)
    known = {
        "features": Features({EMBEDDING: embeddings}),
        "digests": torch.arange(len(targets)),
    } | known
    return Examples.of(classes, None, [(target,) for target in targets.tolist()], **known)


def stored(bank, task):
    with safe_open(bank.path / "tasks" / f"{task}.safetensors", "numpy") as opened:
        arrays = {name: opened.get_tensor(name) for name in opened.offset_keys()}
        return json.loads(opened.metadata()["diki"]), arrays
