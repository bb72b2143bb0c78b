"""A Hugging Face dataset, by id or local path, as a task's splits."""

from pathlib import Path

from diki.bench.datasets.splits import Splits, three_ways
from diki.bench.protocol import TaskSpec
from diki.data.reading import NO_COLUMN, ReadOptions
from diki.data.sources import read_labelled
from diki.errors import DikiError, needs_extra


def read_hub(name: str, spec: TaskSpec, root: Path, seed: int) -> Splits:
    """Without a test split, validation is the test; without either, it is cut in three."""
    with needs_extra("datasets"):
        import datasets

    local = root / name
    try:
        if any((local / file).exists() for file in ("dataset_dict.json", "state.json")):
            loaded = datasets.load_from_disk(str(local))
        else:
            loaded = datasets.load_dataset(str(local) if local.exists() else name)
    except Exception as error:  # its errors come from the hub, Arrow and the disk alike
        raise DikiError(
            f"Cannot load the dataset {name} ({type(error).__name__}). Check its id and the "
            f"connection, or put a copy at {local}."
        ) from error
    options = ReadOptions(None, spec.image_column, spec.label_column, split_column=NO_COLUMN)
    parts = {
        split: read_labelled(part, options=options)
        for split, part in (loaded if isinstance(loaded, dict) else {"train": loaded}).items()
        if split in ("train", "validation", "val", "test")
    }
    if "train" not in parts:
        raise DikiError(f"The dataset {name} has no train split. Choose one that has.")
    val = parts.get("validation") or parts.get("val")
    if "test" in parts:
        return Splits(parts["train"], val, parts["test"])
    return Splits(parts["train"], None, val) if val else three_ways(parts["train"], seed)
