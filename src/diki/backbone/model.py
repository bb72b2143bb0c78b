"""The frozen model, with the tokenizer and preprocessing that belong to it."""

import os
import threading
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint as recompute

from diki.backbone.checkpoint import Checkpoint
from diki.backbone.families import (
    has_text,
    load_image_tower,
    load_text_tower,
    read_preprocessing,
    read_shape,
    read_whole_picture,
)
from diki.backbone.hardware import Hardware, keep_freed_memory
from diki.backbone.int8 import quantise
from diki.backbone.linear import Linear, can_pack
from diki.backbone.record import BackboneRecord
from diki.backbone.tower import ImageTower, RowsByBlock, TextTower, Tower
from diki.defaults import SMALL_MODEL
from diki.errors import DikiError

T = TypeVar("T", bound=Tower)
_TEXTS_PER_IMAGE = 4  # a text has about a quarter of an image's tokens
_SMALL_WIDTH = 384  # that of the small model
_SCALE_WITHOUT_TEXT = 20.0  # the usual one for a cosine to the mean of a class


class Tokens(NamedTuple):
    ids: Tensor  # (texts, length)
    ends: Tensor  # (texts,): the position that the tower reads


class Tokenizer:
    def __init__(self, checkpoint: Checkpoint, length: int, causal: bool):
        from transformers import AutoTokenizer
        from transformers.utils import logging

        folder = checkpoint.tokenizer_folder()
        verbosity = logging.get_verbosity()
        logging.set_verbosity_error()  # it warns of token ids in SigLIP's config that nothing reads
        try:
            self.pretrained = AutoTokenizer.from_pretrained(folder)
        except (OSError, ValueError, TypeError) as error:
            raise DikiError(
                f"The backbone {checkpoint.name} has no usable tokenizer ({error}). "
                "Save its tokenizer beside its weights."
            ) from error
        finally:
            logging.set_verbosity(verbosity)
        self.length = length
        self.causal = causal
        self._lock = threading.Lock()  # a call changes the tokenizer's padding settings

    def __call__(self, texts: Sequence[str]) -> Tokens:
        """Tokenize texts in lower case, padded as the text tower needs.

        SigLIP was trained on lower case padded to full length, and silently fails on anything else.
        CLIP's tower is causal, so nothing after the longest text's end token matters.
        """
        with self._lock:
            encoded = self.pretrained(
                [text.lower() for text in texts],
                padding="longest" if self.causal else "max_length",
                padding_side="right",
                truncation=True,
                max_length=self.length,
                return_attention_mask=True,
                return_tensors="pt",
            )
        ids = encoded["input_ids"]
        if self.causal:
            return Tokens(ids, encoded["attention_mask"].sum(1) - 1)
        return Tokens(ids, torch.full((len(ids),), self.length - 1))


class Backbone:
    """A frozen model. Towers load on first use, so stored labels never need the text tower."""

    def __init__(
        self, checkpoint: Checkpoint, hardware: Hardware, small: BackboneRecord | None = None
    ):
        """`small` is the bank's small model, if it has recorded one."""
        self.checkpoint = checkpoint
        self.small = small
        self.hardware = hardware
        self.preprocessing = read_preprocessing(checkpoint)
        self.whole_picture = read_whole_picture(checkpoint)  # what a new task starts from
        self.depth = read_shape(checkpoint, "vision").depth
        self.has_text = has_text(checkpoint)
        self._loading = threading.Lock()
        self._int8: ImageTower | None = None
        self._image: ImageTower | None = None
        self._text: TextTower | None = None
        self._others: dict[BackboneRecord, Backbone] = {}

    @classmethod
    def load(cls, name: str | os.PathLike[str], hardware: Hardware | None = None) -> "Backbone":
        return cls(Checkpoint.find(name), hardware or Hardware.choose())

    def small_model(self) -> "Backbone":
        """Give the model that a new branch of `diki-plus` is trained in, and that reads patches.

        A backbone that is as small serves itself, and so does a local one, which must need no
        download.
        """
        is_small = read_shape(self.checkpoint, "vision").width <= _SMALL_WIDTH
        if self.small or is_small or self.checkpoint.revision is None:
            return self.named(self.small)
        try:
            checkpoint = Checkpoint.find(SMALL_MODEL)
        except DikiError as error:
            raise DikiError(
                f"Training and inspecting take a second, small model. {error} Or learn with "
                "--method ridge --no-good, which does neither."
            ) from error
        self.small = BackboneRecord.of(checkpoint)
        return self.named(self.small)

    def record_of(self, model: "Backbone") -> BackboneRecord | None:
        """Name a model as a task does, for `named` to find."""
        return None if model is self else BackboneRecord.of(model.checkpoint).without_path()

    def named(self, record: BackboneRecord | None) -> "Backbone":
        """Give the model that a task names. None is this backbone itself."""
        if record is None:
            return self
        with self._loading:
            if record not in self._others:
                place = self.small if self.small and self.small == record else record
                remedy = 'or name a folder that holds it under "small_model" in bank.json.'
                self._others[record] = Backbone(find_recorded(place, remedy), self.hardware)
        return self._others[record]

    @property
    def image(self) -> ImageTower:
        """The image tower in floating point, which passes gradients for training and for maps."""
        with self._loading, self.hardware.explaining_memory():
            if self._image is None:
                self._image = self._frozen(load_image_tower(self.checkpoint, self.hardware.dtype))
        return self._image

    @property
    def inference(self) -> ImageTower:
        """The image tower that features come from. It is `image`, except in int8."""
        if self.hardware.precision != "int8":
            return self.image
        with self._loading, self.hardware.explaining_memory():
            if self._int8 is None:
                tower = load_image_tower(self.checkpoint, self.hardware.dtype).requires_grad_(False)
                quantise(tower)
                self._int8 = self._frozen(tower)
        return self._int8

    @property
    def text(self) -> TextTower:
        with self._loading, self.hardware.explaining_memory():
            if self._text is None:
                self._text = self._frozen(load_text_tower(self.checkpoint, self.hardware.dtype))
        return self._text

    @cached_property
    def tokenize(self) -> Tokenizer:
        text = self.text
        with self._loading:  # `transformers` imports its parts lazily, which two threads must not
            return Tokenizer(self.checkpoint, len(text.positions), text.causal)

    @cached_property
    def scale(self) -> float:
        """The model's own multiplier from cosine to logit."""
        if not self.has_text:
            return _SCALE_WITHOUT_TEXT
        logarithm = self.checkpoint.weights().get("logit_scale")
        if logarithm is None:
            raise DikiError(
                f"{self.checkpoint.name} has no logit_scale. "
                "Save the whole model, with both towers, again."
            )
        return float(logarithm.float().exp())

    def class_texts(self, prompts: Sequence[str]) -> Tensor:
        """Encode prompts. With no prompt or text tower, give zeros, so that names do not count."""
        if self.has_text and any(prompts):
            given = torch.tensor([bool(prompt) for prompt in prompts])
            return self.encode_texts(prompts) * given[:, None]
        return torch.zeros(len(prompts), self.inference.features)

    def encode_texts(self, texts: Sequence[str], branch: RowsByBlock | None = None) -> Tensor:
        """Encode texts as unit features on the CPU, (texts, features)."""
        tokens = self.tokenize(texts)
        with torch.no_grad():
            return self.hardware.retrying_smaller(lambda: self.encode_tokens(tokens, branch)).cpu()

    def encode_tokens(
        self, tokens: Tokens, branch: RowsByBlock | None = None, prefix: RowsByBlock | None = None
    ) -> Tensor:
        """Encode tokens as unit features on the device, with a gradient for branch or prefix."""

        def encode(ids: Tensor, ends: Tensor) -> Tensor:
            x = self.text.run(self.text.embed(ids), branch=branch, prefix=prefix)
            return F.normalize(self.text.pool(x, ends))

        return self.in_text_batches(encode, tokens)

    def in_text_batches(self, encode: Callable[[Tensor, Tensor], Tensor], tokens: Tokens) -> Tensor:
        return with_recomputing(encode, _TEXTS_PER_IMAGE * self.hardware.batch_size, *tokens)

    def _frozen(self, tower: T) -> T:
        tower.requires_grad_(False).to(self.hardware.device)
        keep_freed_memory()
        if can_pack(self.hardware.device, self.hardware.dtype):
            for module in tower.modules():
                if isinstance(module, Linear):
                    module.pack()
        return tower


def find_recorded(record: BackboneRecord, remedy: str) -> Checkpoint:
    """Find a model that a bank names, and check that its weights are the same."""
    try:
        checkpoint = Checkpoint.find(record.id, record.revision)
    except DikiError as error:
        raise DikiError(f"{error} The tasks need that very model: restore it, {remedy}") from error
    if checkpoint.fingerprint != record.fingerprint:
        raise DikiError(
            f"The weights of {record.id} have changed since the tasks were learned. Restore them, "
            f"{remedy}"
        )
    return checkpoint


def with_recomputing(function: Callable[..., Tensor], size: int, *inputs: Tensor) -> Tensor:
    """Run `function` in batches, recomputing each in the backward pass to keep memory flat."""
    batches = list(zip(*(tensor.split(size) for tensor in inputs), strict=True))
    if len(batches) > 1 and torch.is_grad_enabled():
        return torch.cat([recompute(function, *batch, use_reentrant=False) for batch in batches])
    return torch.cat([function(*batch) for batch in batches])
