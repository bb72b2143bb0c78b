"""The hash that names a backbone's weights. It is worked out once for each state of their files."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import torch
import xxhash

from diki.backbone.weights import SavedWeights

_DIGITS = 32


def fingerprint_of(files: Sequence[Path]) -> str:
    """It does not depend on how the weights are split into files.

    Reading them all would take longer than a prediction, so Hugging Face's cache remembers it.
    """
    note = None
    with suppress(OSError, ValueError):  # a cache that cannot be used only costs time
        note = _note_for(files)
        if len(known := note.read_text("ascii")) == _DIGITS:
            return known
    digest, weights = xxhash.xxh3_128(), SavedWeights(files)
    for name in sorted(weights):
        if (tensor := weights[name]).is_floating_point():
            digest.update(name.encode())
            digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    if note:
        with suppress(OSError):
            note.write_text(digest.hexdigest(), "ascii")
    return digest.hexdigest()


def _note_for(files: Sequence[Path]) -> Path:
    from huggingface_hub import cached_assets_path

    states = [(file, file.stat()) for file in files]
    key = [(str(file), s.st_size, s.st_mtime_ns, s.st_ctime_ns) for file, s in states]
    name = xxhash.xxh3_128_hexdigest(ascii(key).encode())
    return cached_assets_path("diki", "fingerprints") / name
