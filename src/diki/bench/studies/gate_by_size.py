"""The paper's gate on a task's own unseen images, by how many images its Gaussian has seen."""

import torch

from diki.bench.runner import Bench
from diki.paper.gaussian import Gaussian

_POINTS = 12
_LEAST = 8


def gate_by_size(bench: Bench, seed: int) -> list[dict[str, float]]:
    """For the protocol's first task, with the covariance as coded and shrunk."""
    setup, task = bench.setup(seed), bench.tasks[0]
    train, test = (setup.images(part).frozen.embedding for part in (task.train, task.test))
    train = train[torch.randperm(len(train), generator=torch.Generator().manual_seed(seed))]
    least = min(_LEAST, len(train))
    sizes = {round(least * (len(train) / least) ** (n / _POINTS)) for n in range(_POINTS + 1)}

    def weight(images: int, shrink: bool) -> float:
        gate = Gaussian.fit(train[:images], shrink=shrink)
        return float(gate.weight(gate.log_density(test)).mean())

    return [
        {"images": n, "coded": weight(n, False), "shrunk": weight(n, True)} for n in sorted(sizes)
    ]
