"""A copy of the backbone whose every weight trains, and the distillation loss between two."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from diki.backbone.families import load_image_tower, load_text_tower
from diki.backbone.model import Backbone, Tokens, with_recomputing

_TEMPERATURE = 2.0


class Tunable(nn.Module):
    """The weights are fp32; the products run in the backbone's precision."""

    def __init__(self, backbone: Backbone, weights: Mapping[str, Tensor]):
        """With no `weights`, it starts as the original model."""
        super().__init__()
        self.backbone = backbone
        self.image = load_image_tower(backbone.checkpoint, torch.float32)
        self.text = load_text_tower(backbone.checkpoint, torch.float32)
        device = backbone.hardware.device
        start = {k: v.to(device, copy=True) for k, v in (weights or self.state_dict()).items()}
        self.load_state_dict(start, assign=True)

    def images(self, pixels: Tensor) -> Tensor:
        def encode(batch: Tensor) -> Tensor:
            with self._autocast():
                return F.normalize(self.image.finish(self.image.embed(batch)))

        return with_recomputing(encode, self.backbone.hardware.batch_size, pixels)

    def texts(self, tokens: Tokens) -> Tensor:
        def encode(ids: Tensor, ends: Tensor) -> Tensor:
            with self._autocast():
                return F.normalize(self.text.pool(self.text.run(self.text.embed(ids)), ends))

        return self.backbone.in_text_batches(encode, tokens)

    def _autocast(self) -> torch.autocast:
        hardware = self.backbone.hardware
        return torch.autocast(hardware.device.type, hardware.dtype, hardware.precision != "fp32")


def distillation(teacher: Tensor, student: Tensor) -> Tensor:
    """KD = H(Z_t, Z_s) + H(Z_tᵀ, Z_sᵀ), over (images, texts) logits.

    H(P, Q) = T²·mean over rows of −Σ softmax(P/T)·log softmax(Q/T), with T = 2.
    """
    p, q = teacher / _TEMPERATURE, student / _TEMPERATURE
    by_image, by_text = F.cross_entropy(q, p.softmax(1)), F.cross_entropy(q.T, p.T.softmax(1))
    return _TEMPERATURE**2 * (by_image + by_text)
