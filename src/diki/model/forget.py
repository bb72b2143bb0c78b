"""Finding the examples that a user wants forgotten: by picture, by id or by name."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import PurePath
from typing import NamedTuple

from diki.data.images import ImageSource, Preprocessing, decode_all, digest, path_of
from diki.data.origins import Origins, absolute, example_digest, example_id
from diki.data.unlabelled import each_image
from diki.data.video import TIME_MARK
from diki.errors import DikiError, listed
from diki.model.examples import Examples

Names = Mapping[int, Origins]  # for each of a task's images, by digest
_ID = re.compile("[0-9a-f]{16}")


class ForgetRequest(NamedTuple):
    """One thing that the user named."""

    text: str | None  # a path, the end of one, or an id
    pictures: dict[int, ImageSource]  # those that could be read there, by digest


def read_unwanted(
    sources: Iterable[ImageSource], preprocessing: Preprocessing
) -> list[ForgetRequest]:
    unwanted = []
    for source in sources:
        found = list(each_image([source]))
        decoded = zip(found, decode_all(found, preprocessing, ahead=0), strict=True)
        pictures = {digest(it.pixels): each for each, it in decoded if it.pixels is not None}
        unwanted.append(ForgetRequest(path_of(source), pictures))
    return unwanted


def names_of(examples: Examples) -> dict[int, Origins]:
    """List every picture that a user can ask to forget, with the names that it goes by."""
    trained_on = examples.tuning.digests.tolist() if examples.tuning else []
    nameless = dict.fromkeys([*examples.other_digests.tolist(), *trained_on], ())
    return nameless | examples.origins_by_digest()


def digests_to_forget(names: Names, earlier: Names, unwanted: Iterable[ForgetRequest]) -> set[int]:
    """Find what was asked for in the task, and among what only its `earlier` versions hold."""
    gone = {each: its for each, its in earlier.items() if each not in names}
    found, unknown = set(), []
    for position, request in enumerate(unwanted):
        meant = _meant(names, gone, request)
        if not meant:
            unknown.append(request.text or f"image {position} of those given")
        found |= meant
    if unknown:
        raise DikiError(
            f"The task has no image {listed(unknown)} to forget, so nothing was changed. Give "
            "the image's file, or the path that it was learned under, or the end of that path."
        )
    return found


def _meant(names: Names, gone: Names, request: ForgetRequest) -> set[int]:
    """A picture counts before its name, since a file's name may have been used again.

    A name must fit one of the task's images at most. It stands for all that are gone and fit it.
    """
    text, meant = request.text, {it for it in request.pictures if it in names or it in gone}
    if not text or (meant := meant | _below(names, text) | _below(gone, text)):
        return meant
    if _ID.fullmatch(text) and ((digest := example_digest(text)) in names or digest in gone):
        return {digest}
    found, before = (_named(its, text, by_ending=not request.pictures) for its in (names, gone))
    if len(found) > 1:
        choices = [f"{name} ({example_id(each)})" for each, name in sorted(found.items())]
        raise DikiError(
            f"{text!r} names {len(found)} of the task's images, so nothing was changed: "
            f"{listed(choices, 5)}. Give more of the path, or the id in brackets."
        )
    return {*found, *before}


def _below(names: Names, folder: str) -> set[int]:
    """Find what was learned from a folder or a video, whether or not it is still there."""
    start = absolute(folder) + os.sep, absolute(folder) + TIME_MARK
    return {each for each, its in names.items() if any(it.path.startswith(start) for it in its)}


def _named(names: Names, text: str, *, by_ending: bool) -> dict[int, str]:
    path, ending = absolute(text), os.sep + str(PurePath(text))
    pairs = [(each, it.path) for each, its in names.items() for it in its]
    found = {each: name for each, name in pairs if name == path}
    if by_ending and not found:
        found = {each: name for each, name in pairs if (os.sep + name).endswith(ending)}
    return found
