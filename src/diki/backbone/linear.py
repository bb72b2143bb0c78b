"""A linear layer, a faster form of it for frozen weights with AVX-512, and a low-rank addition."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "gelu": F.gelu,
    "gelu_pytorch_tanh": partial(F.gelu, approximate="tanh"),
    "quick_gelu": lambda x: F.silu(1.702 * x) / 1.702,
}
FUSED_GELU = {"gelu": "none", "gelu_pytorch_tanh": "tanh"}
# With AVX2 alone, torch's own products and GELU are faster than oneDNN's.
HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
_TYPICAL_ROWS = 1024  # oneDNN picks the weights' layout for this many rows; any count runs


class Linear(nn.Linear):
    def __init__(self, inputs: int, outputs: int, activation: str = "none", bias: bool = True):
        super().__init__(inputs, outputs, bias)
        self.activation = activation
        self._packed: _Packed | None = None

    def reset_parameters(self) -> None:
        """Skip the random initialisation, since weights always come from a checkpoint."""

    def pack(self) -> None:
        """Lay the weights out for oneDNN once instead of at every call, and keep only that copy."""
        self._packed = _Packed(self.weight, self.bias)
        del self.weight

    def row_lengths(self) -> Tensor:
        """Give the length of each output's weights, in fp32."""
        weight = self.weight if self._packed is None else self._packed.dense()
        return weight.float().norm(dim=1)

    def forward(self, input: Tensor) -> Tensor:
        if self._packed is None:
            output = super().forward(input)
        elif input.requires_grad:
            output = _FrozenProduct.apply(input, self._packed)
        elif self.activation in FUSED_GELU:
            return self._packed.product(input, "gelu", FUSED_GELU[self.activation])
        else:
            output = self._packed.product(input)
        return ACTIVATIONS[self.activation](output)


def can_pack(device: torch.device, dtype: torch.dtype) -> bool:
    if device.type != "cpu" or not HAS_AVX512 or not torch.backends.mkldnn.is_available():
        return False
    if dtype not in (torch.float32, torch.bfloat16):
        return False
    # The packed calls are private to torch. If they are gone, have changed, or refuse this type on
    # this processor, the plain layer does the same work.
    x = torch.arange(4, dtype=dtype).view(2, 2)
    try:
        packed = _Packed(x, x[0])
        found = packed.transposed.product(packed.product(x, "gelu", "tanh"))
    except (AttributeError, RuntimeError, TypeError):
        return False
    return torch.allclose(found, F.gelu(F.linear(x, x, x[0]), approximate="tanh") @ x, rtol=0.02)


class _Packed:
    def __init__(self, weight: Tensor, bias: Tensor | None):
        self._bias = bias
        self._blocked = torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS)

    def product(self, x: Tensor, fused: str = "none", variant: str = "") -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(x, self._blocked, self._bias, fused, [], variant)

    def dense(self) -> Tensor:
        return self._blocked.to_dense()

    @cached_property
    def transposed(self) -> "_Packed":
        return _Packed(self.dense().T.contiguous(), None)


class _FrozenProduct(torch.autograd.Function):
    """y = x·Wᵀ + b with a gradient for x alone, so that the backward pass keeps no input."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, packed: _Packed) -> Tensor:
        ctx.packed = packed
        return packed.product(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.packed.transposed.product(gradient), None


def add_low_rank(y: Tensor, x: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """Add x·Aᵀ·B to y, which may be overwritten. Each part of the batch has its own A and B."""
    if a.requires_grad or x.requires_grad:
        found: Tensor = _LowRank.apply(y, x, a, b)
        return found
    return _in_parts(y, a).baddbmm_((a @ _in_parts(x, a).mT).mT, b).view(y.shape)


def _in_parts(x: Tensor, like: Tensor) -> Tensor:
    return x.reshape(len(like), -1, x.shape[-1])


class _LowRank(torch.autograd.Function):
    """Each thin product has the rank as its rows, which is far faster on a CPU."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, x: Tensor, a: Tensor, b: Tensor) -> Tensor:
        thin = a @ _in_parts(x, a).mT
        ctx.save_for_backward(x, a, b, thin)
        summed = torch.baddbmm(_in_parts(y, a), thin.mT, b)
        return summed.view(y.shape)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        x, a, b, thin = ctx.saved_tensors
        outer = _in_parts(gradient, a)
        inner = b @ outer.mT
        return gradient, (inner.mT @ a).view(x.shape), inner @ _in_parts(x, a), thin @ outer
