"""One pass and one training step of ViT-B/16: ours, `transformers`, PEFT's LoRA, and the limit."""

import time
from functools import partial
from statistics import median

import torch
import torch.nn.functional as F

from diki.backbone.encoder import Encoder, adapted_pass, frozen_pass
from diki.backbone.linear import Linear, can_pack
from diki.data.sources import read_labelled
from diki.model.augment import CHANGES
from diki.model.folds import FOLDS, Learner
from diki.model.pictures import Pictures, decode_sets
from diki.model.training import Settings, train

GFLOP_FORWARD = 35
GFLOP_TRAINING = 72
CLASSES = 100


def median_seconds(jobs, rounds):
    """The jobs take turns, so that a change in the machine's speed touches them alike."""
    taken = {name: [] for name in jobs}
    for _ in range(rounds + 1):
        for name, job in jobs.items():
            started = time.perf_counter()
            job()
            if torch.accelerator.is_available():
                torch.accelerator.synchronize()
            taken[name].append(time.perf_counter() - started)
    return {name: median(seconds[1:]) for name, seconds in taken.items()}


def one_pass(backbone, rounds):
    hardware, pixels = backbone.hardware, random_pixels(backbone)

    def peer(dtype):
        model, values = reference(backbone, dtype), normalised(pixels, hardware.device, dtype)
        return torch.no_grad()(lambda: reference_features(model, values))

    jobs = {"diki": lambda: frozen_pass(backbone.image, pixels)}
    jobs["transformers fp32"] = peer(torch.float32)
    if hardware.precision != "fp32":
        jobs[f"transformers {hardware.precision}"] = peer(hardware.dtype)
    return _rates(jobs, rounds, hardware, GFLOP_FORWARD)


def training_step(backbone, rounds):
    """Both train the first 8 blocks against fixed class features, with Adam."""
    from peft import LoraConfig, inject_adapter_in_model

    hardware, tower, pixels = backbone.hardware, backbone.image, random_pixels(backbone)
    texts = torch.randn(CLASSES, tower.features, device=hardware.device)
    targets = torch.arange(len(pixels), device=hardware.device) % CLASSES
    branch = Settings.of("diki").new_branch(tower, torch.Generator())
    ours = torch.optim.Adam(branch.parameters, 1e-3)

    def losses(step, rows):
        yield F.cross_entropy(adapted_pass(tower, pixels, branch.rows()) @ texts.T, targets)

    lora = LoraConfig(r=8, target_modules=r"vision_model.*layers\.[0-7]\..*[qv]_proj")
    model = inject_adapter_in_model(lora, reference(backbone, hardware.dtype))
    values = normalised(pixels, hardware.device, hardware.dtype)
    theirs = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 1e-3)

    def peer():
        theirs.zero_grad()
        F.cross_entropy(
            F.normalize(reference_features(model, values).float()) @ texts.T, targets
        ).backward()
        theirs.step()

    steps = [torch.arange(len(pixels))]
    jobs = {"diki": lambda: train(ours, losses, steps, hardware, schedule=lambda _: 1.0)}
    jobs[f"PEFT LoRA {hardware.precision}"] = peer
    return _rates(jobs, rounds, hardware, GFLOP_TRAINING)


def adapter_step(small, rounds):
    """A whole step of `diki-plus`, from pixels to the optimiser, as a share of the matrix rate."""
    generator, hardware, tower = torch.Generator().manual_seed(0), small.hardware, small.image
    noise = torch.randint(256, (24, 224, 224, 3), generator=generator, dtype=torch.uint8).numpy()
    data = read_labelled([(image, str(at % 4)) for at, image in enumerate(noise)])
    pictures = Pictures(Encoder(small))
    examples = decode_sets(pictures, data, None, small.whole_picture, False)[0]
    labels, width, grid = F.one_hot(examples.targets).bool(), tower.shape.width, 7
    learner = Learner(small, grid * tower.patch, torch.randn(FOLDS, 4, 2 * width), generator)
    rows = torch.arange(24).view(1, FOLDS, 1, -1).expand(4, -1, -1, -1)
    job = partial(learner.train, pictures, examples, labels, rows, tuple(CHANGES), 1e-3)
    rate = rows.numel() / median_seconds({"step": job}, rounds)["step"]
    # Each weight is in a product forward and backward, and attention has two and then four.
    tokens = grid**2 + 1
    gflop = 1e-9 * tower.shape.depth * tokens * width * (48 * width + 12 * tokens)
    gflops = matrix_rate(hardware)
    return {"rate": rate, "gflop": gflop, "gflops": gflops, "of_the_limit": rate * gflop / gflops}


def random_pixels(backbone):
    size = backbone.preprocessing.size
    return torch.randint(256, (backbone.hardware.batch_size, size, size, 3), dtype=torch.uint8)


def matrix_rate(hardware):
    """The best GFLOPS of the MLP's product, plain or packed."""
    kind = {"device": hardware.device, "dtype": hardware.dtype}
    x = torch.randn(hardware.batch_size * 196, 768, **kind)
    layer = Linear(768, 3072).requires_grad_(False).to(**kind)
    weight = layer.weight.normal_()
    layer.bias.zero_()
    if can_pack(hardware.device, hardware.dtype):
        layer.pack()
    products = {"plain": lambda: F.linear(x, weight), "packed": lambda: layer(x)}
    return 2e-9 * x.numel() * 3072 / min(median_seconds(products, 20).values())


def _rates(jobs, rounds, hardware, gflop):
    """Images a second, and the limit that the matrix rate sets."""
    rates = {name: hardware.batch_size / s for name, s in median_seconds(jobs, rounds).items()}
    # Timed last, since a new process's threads take some seconds to spread over the cores.
    gflops = matrix_rate(hardware)
    rates["limit"] = gflops / gflop
    ratios = {name: rates["diki"] / rate for name, rate in rates.items() if name != "diki"}
    return {"batch": hardware.batch_size, "gflops": gflops, "rates": rates, "diki_over": ratios}


def reference(backbone, dtype):
    from transformers import AutoModel

    model = AutoModel.from_pretrained(backbone.checkpoint.folder, dtype=dtype)
    return model.to(backbone.hardware.device)


def normalised(pixels, device, dtype):
    return (pixels.permute(0, 3, 1, 2) / 127.5 - 1).contiguous().to(device, dtype)


def reference_features(model, values):
    return model.get_image_features(pixel_values=values).pooler_output
