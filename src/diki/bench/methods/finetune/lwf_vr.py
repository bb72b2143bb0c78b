"""LwF with vocabulary replay (Ding et al., "Don't Stop Learning")."""

from dataclasses import dataclass

import torch

from diki.backbone.model import Tokens
from diki.bench.methods.base import TrainingTask
from diki.bench.methods.finetune.lwf import Lwf

_WORDS = 10


class LwfVr(Lwf):
    """LwF whose reference texts are sentences of random tokens."""

    @dataclass(frozen=True)
    class Options(Lwf.Options):
        sentences: int = 1000

    def reference_texts(self, task: TrainingTask) -> Tokens:
        tokenize, count = self.backbone.tokenize, self.options.sentences
        every = torch.arange(len(tokenize.pretrained))
        ordinary = every[~torch.isin(every, torch.tensor(tokenize.pretrained.all_special_ids))]
        words = ordinary[torch.randint(len(ordinary), (count, _WORDS), generator=self.generator())]
        # An empty text is CLIP's start and end tokens, or SigLIP's end token and padding.
        empty = tokenize([""] * count)
        if tokenize.causal:
            ids = torch.cat([empty.ids[:, :1], words, empty.ids[:, 1:]], dim=1)
            return Tokens(ids, empty.ends + _WORDS)
        return Tokens(torch.cat([words, empty.ids[:, :-_WORDS]], dim=1), empty.ends)
