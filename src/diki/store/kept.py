"""The copies of its pictures that a task keeps if it was learned with `--keep-pictures`.

A copy is the square that the model saw, as a PNG named by the example's id. So it has no metadata,
and reads back as the very same pixels. A task keeps copies if it has a folder for them.
"""

import shutil
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from diki.data.origins import example_id


class Copies(NamedTuple):
    """What a write of a task means for its copies."""

    identities: Collection[str]  # of all its examples
    pixels: Callable[[str], np.ndarray | None]  # None for a picture that is not at hand
    wanted: bool | None  # None: as before


@contextmanager
def keeping(folder: Path, copies: Copies) -> Iterator[None]:
    """Add the new copies before the block writes the task, and after it delete them if unwanted."""
    existed = folder.is_dir()
    is_wanted = existed if copies.wanted is None else copies.wanted
    present, added = {file.stem for file in folder.glob("*.png")}, []
    try:
        if is_wanted:
            folder.mkdir(parents=True, exist_ok=True)
            for identity in copies.identities:
                if identity not in present and (pixels := copies.pixels(identity)) is not None:
                    added.append(folder / f"{identity}.png")
                    Image.fromarray(pixels).save(part := folder / ".part", "PNG", compress_level=3)
                    part.replace(added[-1])
        yield
    except BaseException:
        with suppress(OSError):
            for file in added:
                file.unlink(missing_ok=True)
            if not existed:
                discard(folder)
        raise
    if not is_wanted:
        discard(folder)


def prune(folder: Path, digests: Collection[int]) -> None:
    """Delete all copies but those of some pictures."""
    wanted = set(map(example_id, digests))
    for file in folder.glob("*.png"):
        if file.stem not in wanted:
            file.unlink()
    (folder / ".part").unlink(missing_ok=True)  # of a writer that was killed


def discard(folder: Path) -> None:
    if folder.is_dir():
        shutil.rmtree(folder)
        with suppress(OSError):  # other tasks have such folders too
            folder.parent.rmdir()
