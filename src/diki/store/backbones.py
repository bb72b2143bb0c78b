"""Find the backbone that a bank was made on, and check that its weights are the same."""

import os

from diki.backbone.checkpoint import Checkpoint
from diki.backbone.hardware import Hardware
from diki.backbone.model import Backbone, find_recorded
from diki.defaults import BACKBONE
from diki.errors import DikiError
from diki.store.folder import BankFolder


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
    record = folder.backbone()
    remedy = f'or set "id" in {folder.path / "bank.json"} to a folder that holds the original.'
    return Backbone(find_recorded(record, remedy), hardware, folder.small_model())
