"""The benchmark. These names are all that a method of your own needs."""

from diki.bench.images import Images
from diki.bench.methods.base import Candidates, Method, TrainingTask

__all__ = ["Candidates", "Images", "Method", "TrainingTask"]
