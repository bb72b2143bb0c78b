"""Trace into an ONNX graph the functions that answer for one task."""

import logging
import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager

import onnx
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from torch import Tensor, nn

from diki.backbone.adapters import Adapters
from diki.backbone.encoder import ADAPTED, EMBEDDING, Part, adapted_pass, frozen_pass
from diki.backbone.families import load_image_tower
from diki.backbone.linear import ACTIVATIONS, Linear
from diki.backbone.model import Backbone
from diki.backbone.tower import ImageTower
from diki.errors import DikiError
from diki.export.resize import length_of, scaled
from diki.model.acceptance import Thresholds
from diki.model.inspection import in_pixels
from diki.model.task import Task

INPUT = "image"
PATCHES = "patches"
_OPSET = 21  # the first with a scale for each block of weights
_BLOCK = 128
_MAX_BYTES = 2 * 10**9  # protobuf allows one file 2 GiB


def parts_of(task: Task) -> list[Part]:
    return sorted({EMBEDDING, ADAPTED, *task.parts})


def outputs_of(task: Task, thresholds: Thresholds | None) -> list[str]:
    where = ["map", "region"] if task.inspection else []
    return ["probabilities", "familiar", "novelty", *where, *(["accepted"] if thresholds else [])]


def traced(
    task: Task, backbone: Backbone, thresholds: Thresholds | None, *, int8: bool
) -> onnx.ModelProto:
    """Trace a task. After its `outputs_of` come its parts and patches, for checking the model."""
    tower = load_image_tower(backbone.checkpoint, torch.float32).requires_grad_(False)
    small = tower
    if task.small_model:
        checkpoint = backbone.named(task.small_model).checkpoint
        small = load_image_tower(checkpoint, torch.float32).requires_grad_(False)
    model = _Answering(tower, small, task, thresholds).eval()
    example = torch.zeros(48, 64, 3, dtype=torch.uint8)
    model(example)  # so that what the task works out on first use is a constant of the graph
    for each in {tower, small} if int8 else ():
        _shrink(each)
    if sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers())) > _MAX_BYTES:
        remedy = "Use a smaller backbone." if int8 else "Give --int8."
        raise DikiError(f"The backbone is over the 2 GB that one ONNX file can hold. {remedy}")
    inner = [part.name for part in parts_of(task)] + [PATCHES] * bool(task.inspection)
    with _quietly():
        program = torch.onnx.export(
            model,
            (example,),
            input_names=[INPUT],
            output_names=[*outputs_of(task, thresholds), *inner],
            dynamic_shapes=({0: "height", 1: "width"},),
            opset_version=_OPSET,
            verbose=False,
        )
    assert program is not None
    ClearMetadataAndDocStringPass()(program.model)  # they hold this machine's paths
    return program.model_proto


class _Answering(nn.Module):
    def __init__(
        self, tower: ImageTower, small: ImageTower, task: Task, thresholds: Thresholds | None
    ):
        super().__init__()
        self.tower, self.small, self.task, self.thresholds = tower, small, task, thresholds

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        tower, task, parts = self.tower, self.task, parts_of(self.task)
        pixels = scaled(image, task.preprocessing)[None]
        frozen = frozen_pass(tower, pixels, [part for part in parts if part != ADAPTED])
        adapted = frozen.embedding
        if isinstance(task.branch, Adapters):
            adapted = task.branch.features(self.small, pixels)
        elif task.branch:
            adapted = adapted_pass(tower, pixels, task.branch.rows())
        features = frozen.with_adapted(adapted)
        margins = task.match(frozen).margin
        inner, where = [features.parts[part] for part in parts], []
        if task.inspection:
            frame = scaled(image, task.views[-1])[None]
            inner.append(task.inspection.patches.reader.tokens(self.small, frame)[0])
            probabilities, novelties, familiar, grid, region = task.inspect(
                features, margins, inner[-1]
            )
            sides = torch.stack([length_of(image, axis) for axis in (1, 0, 1, 0)])
            where = [grid, in_pixels(region, sides)]
        else:
            (probabilities, novelties), familiar = task.answer(features, margins), margins >= 0
        answers = [probabilities[0], familiar[0], novelties[0], *where]
        if self.thresholds:
            chosen = task.classes.chosen(probabilities)[0]
            confidence = task.classes.confidence(probabilities)[0]
            answers.append(familiar[0] & self.thresholds(chosen, confidence, novelties[0]))
        return *answers, *inner


def _shrink(tower: ImageTower) -> None:
    """Store weights in 8 bits, but the first layers' in fp16.

    ONNX Runtime also rounds the inputs of 8-bit weights, which those layers cannot bear.
    """
    for name, layer in list(tower.named_modules()):
        if isinstance(layer, Linear):
            is_first = name.startswith(("patches", "blocks.0."))
            tower.set_submodule(name, _HalfLinear(layer) if is_first else _ByteLinear(layer))


class _SmallLinear(nn.Module, ABC):
    def __init__(self, layer: Linear):
        super().__init__()
        self.activation, self.bias = layer.activation, layer.bias

    @abstractmethod
    def weights(self) -> Tensor:
        """Return the weights in fp32, (inputs, outputs)."""

    def forward(self, x: Tensor) -> Tensor:
        y = x @ self.weights()
        return ACTIVATIONS[self.activation](y if self.bias is None else y + self.bias)


class _HalfLinear(_SmallLinear):
    def __init__(self, layer: Linear):
        super().__init__(layer)
        self.halves = nn.Buffer(layer.weight.T.half().contiguous())

    def weights(self) -> Tensor:
        return self.halves.float()


class _ByteLinear(_SmallLinear):
    """A linear layer of signed bytes, with a scale for each block of inputs to each output."""

    def __init__(self, layer: Linear):
        super().__init__(layer)
        weights = layer.weight.T
        self.block = math.gcd(len(weights), _BLOCK)  # OpenVINO takes no part of a block
        scales = torch.stack([block.abs().amax(0) for block in weights.split(self.block)])
        self.scales = nn.Buffer(scales.clamp(min=1e-20) / 127)
        steps = weights / self.scales.repeat_interleave(self.block, dim=0)
        self.codes = nn.Buffer(steps.round().to(torch.int8).contiguous())

    def weights(self) -> Tensor:
        return torch.onnx.ops.symbolic(
            "DequantizeLinear",
            (self.codes, self.scales),
            {"axis": 0, "block_size": self.block},
            dtype=torch.float32,
            shape=self.codes.shape,
            version=_OPSET,
        )


@contextmanager
def _quietly() -> Iterator[None]:
    """Silence the exporter's warnings about its own internals, which no user can act on."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)
