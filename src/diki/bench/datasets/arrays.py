"""Datasets that come as arrays: CIFAR-100's pickles and MNIST's IDX files."""

import codecs
import pickle
from pathlib import Path
from typing import Any

import numpy as np

from diki.bench.datasets.splits import Splits, numbered, with_validation

_DIGITS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]


def read_cifar100(folder: Path, seed: int) -> Splits:
    classes = _unpickle(folder / "meta")["fine_label_names"]
    parts = []
    for name in ("train", "test"):
        saved = _unpickle(folder / name)
        images = saved["data"].pixels.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
        parts.append(numbered(str(folder), zip(images, saved["fine_labels"], strict=True), classes))
    return with_validation(parts[0], parts[1], seed)


def read_mnist(folder: Path, seed: int) -> Splits:
    classes = [f"{digit} - {word}" for digit, word in enumerate(_DIGITS)]
    parts = []
    for name in ("train", "t10k"):
        images = _read_idx(folder / f"{name}-images-idx3-ubyte")
        labels = _read_idx(folder / f"{name}-labels-idx1-ubyte")
        parts.append(numbered(str(folder), zip(images, labels, strict=True), classes))
    return with_validation(parts[0], parts[1], seed)


def _read_idx(file: Path) -> np.ndarray:
    content = file.read_bytes()
    if content[:3] != b"\0\0\x08":
        raise ValueError(f"{file.name} is not an unzipped IDX file of bytes")
    shape = np.frombuffer(content, ">u4", count=content[3], offset=4)
    return np.frombuffer(content, np.uint8, offset=4 + shape.nbytes).reshape(shape)


class _Inert:
    """Stands in for a pickled NumPy type, and does nothing."""

    def __init__(self, *arguments: Any):
        pass

    def __setstate__(self, state: Any) -> None:
        pass


class _Bytes(_Inert):
    """Stands in for a pickled array, and takes only its bytes."""

    def __setstate__(self, state: Any) -> None:
        _, shape, _, column_major, content = state
        content = content.encode("latin1") if isinstance(content, str) else content
        values = np.frombuffer(content, np.uint8)
        self.pixels = values.reshape(shape, order="F" if column_major else "C")


class _DataOnly(pickle.Unpickler):
    """A pickle can name any function to call. This one reaches only the stand-ins above."""

    def find_class(self, module: str, name: str) -> Any:
        if module.split(".")[0] == "numpy" and name in ("_reconstruct", "ndarray", "dtype"):
            return _Bytes if name == "_reconstruct" else _Inert
        if (module, name) == ("_codecs", "encode"):  # how Python 3 writes bytes in protocol 2
            return lambda text, _: codecs.latin_1_encode(text)[0]
        raise ValueError(f"the pickle asks to run {module}.{name}, which CIFAR-100's never does")


def _unpickle(file: Path) -> dict[str, Any]:
    with file.open("rb") as stream:
        try:
            saved = _DataOnly(stream, encoding="latin1").load()
        except (pickle.UnpicklingError, EOFError) as error:
            raise ValueError(f"{file.name} is not a whole pickle") from error
    return {_text(key): _texts(value) for key, value in saved.items()}


def _texts(value: Any) -> Any:
    return [_text(item) for item in value] if isinstance(value, list) else value


def _text(value: Any) -> Any:
    return value.decode("latin1") if isinstance(value, bytes) else value
