"""The peer of `diki-plus`: a ResNet-18 from ImageNet with all its weights tuned, in plain torch.

It is the network of timm's `resnet18.a1_in1k`, written out here since timm needs torchvision. It
trains in bf16 on the processors where diki does.
"""

import math
import time

import numpy as np
import torch
import torch.nn.functional as F
from huggingface_hub import hf_hub_download
from PIL import Image
from safetensors.torch import load_file
from torch import nn

from diki.backbone.hardware import Hardware

WEIGHTS = "timm/resnet18.a1_in1k"
SIZE, STEP = 128, 16
MEAN, STD = 255 * torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]


class Block(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.bn1, self.bn2 = nn.BatchNorm2d(outputs), nn.BatchNorm2d(outputs)
        self.downsample = nn.Sequential()
        if stride > 1:
            self.downsample.append(nn.Conv2d(inputs, outputs, 1, stride, bias=False))
            self.downsample.append(nn.BatchNorm2d(outputs))

    def forward(self, x):
        change = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu()))
        return (self.downsample(x) + change).relu()


class ResNet18(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
        self.layer1 = nn.Sequential(Block(64, 64), Block(64, 64))
        self.layer2 = nn.Sequential(Block(64, 128), Block(128, 128))
        self.layer3 = nn.Sequential(Block(128, 256), Block(256, 256))
        self.layer4 = nn.Sequential(Block(256, 512), Block(512, 512))
        self.fc = nn.Linear(512, 1000)
        self.load_state_dict(load_file(hf_hub_download(WEIGHTS, "model.safetensors")))
        self.fc = nn.Linear(512, classes)
        self.to(memory_format=torch.channels_last)

    def forward(self, images):
        x = ((images - MEAN) / STD).contiguous(memory_format=torch.channels_last)
        x = F.max_pool2d(self.bn1(self.conv1(x)).relu(), 3, 2, 1)
        return self.fc(self.layer4(self.layer3(self.layer2(self.layer1(x)))).mean((2, 3)))


def read(files):
    pictures = (Image.open(file).convert("RGB").resize((SIZE, SIZE)) for file in files)
    return torch.from_numpy(np.stack([*pictures])).permute(0, 3, 1, 2)


def augmented(images):
    """Crop to 80% a side or more, mirror, turn by quarters, and change the brightness by 10%."""
    count = len(images)
    sides = 0.8 + 0.2 * torch.rand(count, 2)
    matrices = torch.diag_embed(sides * (2 * torch.randint(2, (count, 2)) - 1))
    matrices = torch.where(torch.rand(count, 1, 1) < 0.5, matrices, matrices.flip(2))
    shifts = (1 - sides) * (2 * torch.rand(count, 2) - 1)
    grid = F.affine_grid(torch.cat([matrices, shifts[..., None]], 2), images.shape, False)
    moved = F.grid_sample(images.float(), grid, "bicubic", "border", False)
    return moved * (0.9 + 0.2 * torch.rand(count, 1, 1, 1))


def tune(pairs, rate, *, samples=math.inf, seconds=math.inf, seed=0):
    """Train on (file, label) pairs for so many samples or seconds. Return what labels files."""
    started = time.perf_counter()
    torch.manual_seed(seed)
    names = sorted({label for _, label in pairs})
    images = read(file for file, _ in pairs)
    targets = torch.tensor([names.index(label) for _, label in pairs])
    model, in_bf16 = ResNet18(len(names)), Hardware.choose("cpu").precision == "bf16"
    optimizer = torch.optim.AdamW(model.parameters(), rate, fused=True)
    order, seen = torch.empty(0, dtype=torch.long), 0
    while (done := max(seen / samples, (time.perf_counter() - started) / seconds)) < 1:
        if len(order) < STEP:
            order = torch.cat([order, torch.randperm(len(images))])
        rows, order, seen = order[:STEP], order[STEP:], seen + STEP
        factor = min(10 * done, (1 + math.cos(math.pi * (done - 0.1) / 0.9)) / 2)
        optimizer.param_groups[0]["lr"] = rate * factor
        optimizer.zero_grad()
        batch = augmented(images[rows])
        with torch.autocast("cpu", torch.bfloat16, enabled=in_bf16):
            logits = model(batch)
        F.cross_entropy(logits.float(), targets[rows], label_smoothing=0.1).backward()
        optimizer.step()
    model.eval()

    @torch.no_grad()
    def labels(files):
        logits = torch.cat([model(batch) for batch in read(files).split(64)])
        return [names[at] for at in logits.argmax(1)]

    return labels
