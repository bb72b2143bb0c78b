"""Anomalib's PatchCore with its defaults, for inspection.py. It runs in an environment of its own.

It is fitted to the files that are its arguments. For each file that is then named on its input, it
prints the score and the seconds that it took.
"""

import sys
import time

import torch
from anomalib.data.utils import read_image
from anomalib.models import Patchcore


def prepared(module, file):
    return module.pre_processor.transform(read_image(file, as_tensor=True))[None]


@torch.no_grad()
def fitted(files):
    torch.manual_seed(0)
    module = Patchcore()
    module.model.train().feature_extractor.eval()
    for file in files:
        module.model(prepared(module, file))
    module.model.subsample_embedding(module.coreset_sampling_ratio)
    return module.eval()


@torch.no_grad()
def scored(module, file):
    started = time.perf_counter()
    score = float(module.model(prepared(module, file)).pred_score)
    return score, time.perf_counter() - started


if __name__ == "__main__":
    replies, sys.stdout = sys.stdout, sys.stderr  # Anomalib prints too
    patchcore = fitted(sys.argv[1:])
    for line in sys.stdin:
        print(*scored(patchcore, line.removesuffix("\n")), file=replies, flush=True)
