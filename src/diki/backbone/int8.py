"""The image tower with its products in 8 bits. It needs no images to calibrate on.

Outliers are what breaks 8 bits, and they are met in three ways.

- Between blocks, a few channels hold most of a token. So the tokens are kept rotated, as in QuaRot
  (Ashkboos et al., arXiv 2404.00456), with the rotation folded into the weights. After a layer
  norm every channel is then about N(0, 1), and one fixed scale serves every image.
- Inside a block, a few tokens are far larger than the rest. There each token has its own scale.
- Rounding the first block would cost more than rounding all the others together, so it stays in
  floating point.
"""

import math
from contextlib import suppress
from functools import cache

import torch
from torch import Tensor, nn

from diki.backbone.linear import ACTIVATIONS, FUSED_GELU, HAS_AVX512, Linear
from diki.backbone.tower import Block, ImageTower

_STEPS_PER_DEVIATION = 30  # a byte then covers ±4.2 standard deviations
_MIDDLE = 128  # the byte that stands for 0 among values of either sign
_GELU_ZERO = 32  # the same after a GELU, which leaves most bytes for what lies above
_GELU_DIP = 0.17  # no GELU gives less than minus this


def quantise(tower: ImageTower) -> None:
    """Convert a frozen tower to int8 in place. No gradient flows through it afterwards."""
    tower.first_norm = nn.Sequential(tower.first_norm, Rotation(1))
    tower.unrotate = Rotation(-1)
    steps = _weight_steps()
    for index, block in enumerate(tower.blocks):
        assert isinstance(block, Block)
        _rotate(block)
        if index:
            block.set_submodule("qkv", _AfterNorm(block.qkv, steps))
            block.set_submodule("out", _ByToken(block.out, steps, _MIDDLE))
            block.set_submodule("up", _AfterNorm(block.up, steps))
            block.set_submodule("down", _ByToken(block.down, steps, _GELU_ZERO))
        block.to(tower.positions.dtype)


def can_quantise() -> bool:
    """Say whether oneDNN's int8 products work. Torch keeps them private, and may lack them."""
    return _weight_steps() > 0


@cache
def _weight_steps() -> int:
    """Find the largest byte that a weight may have, or 0 if no product comes out right.

    An x86 without VNNI adds each two products in 16 bits, and cuts off what does not fit.
    """
    layer = Linear(64, 64, bias=False).requires_grad_(False)
    layer.weight.fill_(1).tril_()  # every output differs, so a wrong layout shows too
    largest = torch.full((64, 64), 127.0)
    with suppress(AttributeError, RuntimeError, TypeError):
        for steps in (127, 64):
            if torch.allclose(_AfterNorm(layer, steps)(largest.clone()), layer(largest)):
                return steps
    return 0


class Rotation(nn.Module):
    """An all-pass filter along the channels, which spreads each one evenly over all.

    It keeps a token's mean and length, so it commutes with a plain layer norm. -1 undoes 1.
    """

    def __init__(self, direction: int):
        super().__init__()
        self.direction = direction

    def forward(self, x: Tensor) -> Tensor:
        width = x.shape[-1]
        frequencies = torch.arange(width // 2 + 1)
        phases = math.pi * frequencies**2 / width * (2 * frequencies < width)  # the last is real
        spectrum = torch.fft.rfft(x.float()).mul_((1j * self.direction * phases).exp())
        return torch.fft.irfft(spectrum, width).to(x.dtype)


def _rotate(block: Block) -> None:
    """Adapt a block in place to rotated tokens, in fp32, with norms that fill a byte's range."""
    rotate = Rotation(1)
    block.float()
    for norm, layer in ((block.norm1, block.qkv), (block.norm2, block.up)):
        layer.bias.add_(layer.weight @ norm.bias)
        layer.weight.data = rotate(layer.weight * (norm.weight / _STEPS_PER_DEVIATION))
        norm.weight.fill_(_STEPS_PER_DEVIATION)
        norm.bias.zero_()
    for layer in (block.out, block.down):
        layer.weight.data = rotate(layer.weight.T.contiguous()).T.contiguous()
        layer.bias.data = rotate(layer.bias)


class _Int8Linear(nn.Module):
    """A linear layer with signed-byte weights, scaled for each output, and unsigned-byte inputs."""

    def __init__(self, layer: Linear, weight_steps: int, zero: int = _MIDDLE):
        super().__init__()
        self.activation, self.zero = layer.activation, zero
        self.bias = layer.bias
        self._scales = layer.weight.abs().amax(1).clamp(min=1e-20) / weight_steps
        rounded = (layer.weight / self._scales[:, None]).round_().to(torch.int8)
        self._packed = torch.ops.onednn.qlinear_prepack(rounded, None)
        self._offsets = torch.zeros(len(rounded), dtype=torch.long)

    def product(self, steps: Tensor, bias: Tensor | None, gelu: str = "") -> Tensor:
        """Multiply `steps` (from -zero to 255 - zero) by the weights. `steps` is overwritten."""
        # A negative float has no defined unsigned value, but a negative integer wraps around.
        signed = steps.round_().to(torch.int8 if self.zero == _MIDDLE else torch.int16)
        codes = signed.to(torch.uint8).add_(self.zero)
        inputs, weights = (codes, 1.0, self.zero), (self._packed, self._scales, self._offsets)
        outputs, fused = (1.0, 0, steps.dtype), "gelu" if gelu else "none"
        return torch.ops.onednn.qlinear_pointwise(
            *inputs, *weights, bias, *outputs, fused, [], gelu
        )


class _AfterNorm(_Int8Linear):
    def forward(self, x: Tensor) -> Tensor:
        gelu = FUSED_GELU.get(self.activation, "") if HAS_AVX512 else ""
        y = self.product(x.clamp_(-128, 127), self.bias, gelu)
        return y if gelu else ACTIVATIONS[self.activation](y)


class _ByToken(_Int8Linear):
    def forward(self, x: Tensor) -> Tensor:
        if self.zero == _GELU_ZERO:
            peak = _highest(x).clamp(min=_GELU_DIP * 255 / _GELU_ZERO)
        else:
            peak = _highest(x.abs()).clamp(min=1e-20)
        step = peak / (254 - self.zero)  # one to spare, for the rounding of half precision
        return self.product(x.div_(step), None).mul_(step).add_(self.bias)


def _highest(x: Tensor) -> Tensor:
    """Find each token's largest value. The result is right only if that value is positive.

    Positive floats sort like their bits. Comparing the bits as integers spares half precision a
    conversion, which would take most of the time.
    """
    bits = x.view(torch.int16 if x.element_size() == 2 else torch.int32)
    return bits.amax(-1, keepdim=True).view(x.dtype)
