"""Find the backbone that a bank or a task was made on, and check that its weights are the same."""

import os
from dataclasses import replace
from pathlib import Path, PurePath

from diki.backbone.checkpoint import Checkpoint, last_seen
from diki.backbone.hardware import Hardware
from diki.backbone.model import Backbone, find_recorded
from diki.backbone.record import BackboneRecord
from diki.defaults import BACKBONE
from diki.errors import DikiError
from diki.store.folder import BankFolder
from diki.store.lone import LoneFile


def backbone_for(
    folder: BankFolder, wanted: str | os.PathLike[str] | None, hardware: Hardware
) -> Backbone:
    """Load the backbone of the bank in `folder`, or for a new bank `wanted` or the default."""
    folder.check_vacant()
    if not folder.exists():
        model = Backbone.load(wanted or BACKBONE, hardware)
        _ = model.scale  # refuses a SigLIP or CLIP that was saved without its text tower
        return model
    record = folder.backbone()
    if (
        wanted not in (None, record.id)
        and Checkpoint.find(wanted).fingerprint != record.fingerprint
    ):
        raise DikiError(
            f"{folder.path} is a bank on {record.id}, and {wanted} has other weights. "
            "Leave --backbone out, or use another bank."
        )
    return recorded_backbone(folder, hardware)


def recorded_backbone(folder: BankFolder, hardware: Hardware) -> Backbone:
    if isinstance(folder, LoneFile):
        checkpoint, small = _found_for(folder.path, folder.backbone()), folder.small_model()
        small = small and BackboneRecord.of(_found_for(folder.path, small))
        return Backbone(checkpoint, hardware, small)
    record = folder.backbone()
    remedy = f'or set "id" in {folder.path / "bank.json"} to a folder that holds the original.'
    return Backbone(find_recorded(record, remedy), hardware, folder.small_model())


def _found_for(file: Path, record: BackboneRecord) -> Checkpoint:
    """Find a model that a lone file names: in a folder of its name beside the file, or on the hub.

    The file has no path, so a local model may also be where this machine last loaded it from.
    """
    beside = file.absolute().parent / PurePath(record.id).name
    remedy = f"or put its folder, or a link to that, at {beside}."
    if beside.is_dir():
        record = replace(record, id=str(beside))
    elif record.revision is None and not Path(record.id).is_absolute():
        record = replace(record, id=str(last_seen(record.fingerprint) or beside))
    return find_recorded(record, remedy)
