"""Finding the examples that a user wants forgotten: by picture, by id or by name."""

import os
from collections.abc import Iterable
from pathlib import PurePath
from typing import NamedTuple

from diki.data.batches import decode_all, digest
from diki.data.decoded_set import example_name
from diki.data.folders import each_image
from diki.data.images import ImageSource
from diki.data.preprocessing import Preprocessing
from diki.errors import DikiError, listed
from diki.task.examples import Examples, example_id


class Unwanted(NamedTuple):
    text: str | None  # a path, the end of one, or an id
    digest: int | None  # if there was a picture to read
    source: ImageSource


def read_unwanted(
    sources: ImageSource | Iterable[ImageSource], preprocessing: Preprocessing
) -> list[Unwanted]:
    given = list(each_image(sources))
    decoded = decode_all(given, preprocessing, ahead=0)
    return [
        Unwanted(image.path, None if image.pixels is None else digest(image.pixels), source)
        for source, image in zip(given, decoded, strict=True)
    ]


def digests_to_forget(examples: Examples, unwanted: Iterable[Unwanted]) -> set[int]:
    """A picture counts before a name, since a file's name may have been used again."""
    learned = {*examples.digests.tolist(), *examples.unkept.tolist()}
    by_id = {example_id(each): each for each in learned}
    found, unknown = set(), []
    for position, (text, its_digest, _) in enumerate(unwanted):
        if its_digest is not None and its_digest in learned:
            found.add(its_digest)
        elif text in by_id:
            found.add(by_id[text or ""])
        elif named := _by_name(examples, text or "", exactly=its_digest is not None):
            found |= named
        else:
            unknown.append(text or f"image {position} of those given")
    if unknown:
        raise DikiError(
            f"The task has no image {listed(unknown)} to forget, so nothing was changed. Give "
            "the image's file, or the path that it was learned under, or the end of that path."
        )
    return found


def _by_name(examples: Examples, text: str, *, exactly: bool) -> set[int]:
    """A path stands for a deleted file or folder. Unless `exactly`, so does the end of one."""
    if not text or "\0" in text:
        return set()
    rows = list(zip(examples.names, examples.digests.tolist(), strict=True))
    path = example_name(text)
    found = {each: name for name, each in rows if name == path}
    if not found and not exactly:
        if below := {each for name, each in rows if name.startswith(path + os.sep)}:
            return below
        ending = os.sep + str(PurePath(text))
        found = {each: name for name, each in rows if name.endswith(ending)}
    if len(found) > 1:
        choices = [f"{name} ({example_id(each)})" for each, name in sorted(found.items())]
        raise DikiError(
            f"{text!r} names {len(found)} of the task's images, so nothing was changed: "
            f"{listed(choices, 5)}. Give more of the path, or the id in brackets."
        )
    return set(found)
