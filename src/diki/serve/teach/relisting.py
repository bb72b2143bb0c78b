"""Listing a task's pictures again from their files.

That is needed when the catalogue has been lost, and when `learn --replace` has given the task
another way to see an image, since a picture's id and features depend on that.
"""

import logging
from dataclasses import replace
from pathlib import Path

from diki.data.images import Preprocessing, batched
from diki.serve.teach.catalogue import CATALOGUE, Catalogue, Entry, Picture
from diki.serve.teach.history import History
from diki.serve.teach.uploads import entries_of

logger = logging.getLogger("diki")

_AT_ONCE = 16


def list_lost(catalogue: Catalogue, preprocessing: Preprocessing) -> None:
    """List the picture files that have no row. Those not learned by the task go to the inbox."""
    if files := catalogue.unlisted():
        logger.warning(
            "%s lacked %d of the pictures beside it, which are now listed again.",
            catalogue.folder / CATALOGUE,
            len(files),
        )
        _list(catalogue, files, preprocessing, {})


def list_anew(catalogue: Catalogue, history: History, preprocessing: Preprocessing) -> None:
    """List all uploads again under a new preprocessing. They keep their pending labels.

    Examples from elsewhere leave the catalogue, since they have no file to read again.
    """
    with catalogue.transaction():
        old = {picture.file: picture for picture in catalogue.pictures.values() if picture.file}
        pending = catalogue.table("pending")
        catalogue.remove("pending", pending)
        catalogue.unlist(list(catalogue.pictures))
        history.clear()
        catalogue.set_preprocessing(preprocessing)
        _list(catalogue, [catalogue.folder / file for file in old], preprocessing, old)
        for picture in catalogue.pictures.values():
            if not picture.error and (label := pending.get(old[picture.file or ""].id)):
                catalogue.put("pending", {picture.id: label})


def _list(
    catalogue: Catalogue, files: list[Path], preprocessing: Preprocessing, old: dict[str, Picture]
) -> None:
    with catalogue.transaction():
        for batch in batched(filter(Path.is_file, files), _AT_ONCE):
            named = [(file.name, file.read_bytes()) for file in batch]
            preprocessing, entries = entries_of(named, preprocessing)
            for (name, content), entry in zip(named, entries, strict=True):
                if isinstance(entry, Entry) and entry.picture.id in catalogue.pictures:
                    entry = "It is a copy of another picture."
                if isinstance(entry, str):  # it is listed all the same, so that it can be deleted
                    entry = Entry(
                        Picture(Path(name).stem, name, len(content), (), (0, 0), error=entry)
                    )
                origins = old.get(name, entry.picture).origins
                picture = replace(entry.picture, file=name, origins=origins)
                catalogue.add([Entry(picture, thumbnail=entry.thumbnail)])
        catalogue.set_preprocessing(preprocessing)
