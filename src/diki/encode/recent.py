"""The features of the last few images, in memory, for someone who asks about them again."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

_ENTRIES = 256


class RecentFeatures:
    def __init__(self) -> None:
        self._entries: OrderedDict[str, Tensor] = OrderedDict()
        self._lock = threading.Lock()

    def tensors(self, keys: Sequence[str], compute: Callable[[list[int]], Tensor]) -> Tensor:
        """A row for each key. `compute` is given the positions of those that are missing."""
        with self._lock:
            found = {at: self._entries[key] for at, key in enumerate(keys) if key in self._entries}
        if missing := [at for at in range(len(keys)) if at not in found]:
            found.update(zip(missing, compute(missing), strict=True))
        with self._lock:
            for at, key in enumerate(keys):
                self._entries[key] = found[at]
                self._entries.move_to_end(key)
            while len(self._entries) > _ENTRIES:
                self._entries.popitem(last=False)
        return torch.stack([found[at] for at in range(len(keys))])
