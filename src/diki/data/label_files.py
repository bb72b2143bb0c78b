"""Read what a label file says of the images on disk, and find such files in a folder."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

from diki.data.columns import headers_for, image_column, read_columns
from diki.data.file_kinds import has_image_suffix
from diki.data.formats import BINARY, LABEL_SUFFIXES, PROSE, read_table
from diki.data.inventory import Inventory, folders_between
from diki.data.labelled import LabelledSet
from diki.data.labels import MULTI_LABEL_HINT
from diki.data.locating import ImagesNotFoundError, Locator, on_disk
from diki.data.names import says_labels, says_notes, says_split, split_of, splits_among
from diki.data.reading import NO_COLUMN, Entry, Listing, ReadOptions
from diki.data.tables import Table, positions_of, read_bytes
from diki.errors import DikiError, listed

_MENTIONS = 3  # a README names an image or two, and a label file more


def read_file(file: Path, options: ReadOptions) -> Listing:
    """Read a label file that was given by itself."""
    table = _table(file, options)
    listing = _listing(table, [file.parent], Locator(options.image_folder), options)
    if not split_of(file.stem):
        _split_as_folders_are(listing, file.parent, options)
    return listing


class LabelFiles:
    """The files of a folder that speak of its images."""

    def __init__(self, found: Inventory, options: ReadOptions):
        self._found, self._options = found, options
        self._locate = Locator(options.image_folder, found.unusable)
        self._names = {name for image in found.images for name in (image.stem, image.name)}
        self.listings: list[Listing] = []
        self.faults: dict[Path, DikiError] = {}  # of those that could not be read
        self.broken_formats: set[str] = set()
        self.strays: list[DikiError] = []  # of tables that seem to be about something else
        self.unopened: list[Path] = []  # such as a caption for each image; they may hold labels
        for file in found.other_files:
            suffix, is_named = file.suffix.lower(), says_labels(file.name)
            is_form = "submission" in file.name.lower()  # Kaggle's has made-up labels
            is_notes = suffix in PROSE and says_notes(file.stem)
            if suffix not in LABEL_SUFFIXES or is_form or is_notes:
                continue
            if file.stem in self._names and not (is_named and file.parent == found.root):
                self.unopened.append(file)
            else:
                self.unopened += [file] * (is_named and suffix in BINARY)
                self._add(file, is_named)

    def _add(self, file: Path, is_named: bool) -> None:
        """Read a file. A fault counts once it is clear that the file is about the images."""
        is_table, format = file.suffix.lower() not in PROSE + BINARY, ""
        counts = is_named and is_table
        try:
            table = _table(file, self._options, self._names)
            counts = self._has_row_for_each(table, file)
            if not self._lists_images(table):
                raise DikiError(table.lacking(["image"], "Give it a header, with path and label."))
            counts, format = is_named or is_table or len(table.rows) >= _MENTIONS, table.format
            self.listings.append(self._read(file, table))
        except DikiError as error:
            if isinstance(error, ImagesNotFoundError):  # test images are often not downloaded
                counts = counts and error.are_files and split_of(file.stem) != "test"
            with suppress(DikiError):
                counts = counts or self._found.mentioned_in(read_bytes(file)) >= _MENTIONS
            if counts:
                self.faults[file] = error
                self.broken_formats.add(format)
            elif is_table:
                self.strays.append(error)

    def _has_row_for_each(self, table: Table, file: Path) -> bool:
        """Say whether a table has labels or splits for most images, even under other names."""
        has_labels = "label" in positions_of(table.header, headers_for(self._options))
        least = max(len(self._found.images) / 2, len(self._found.folder_names))
        return len(table.rows) > least and (has_labels or says_split(file.stem))

    def _lists_images(self, table: Table) -> bool:
        """Tell a table of images from one of classes or of epochs, whose numbers look like ids."""
        ids = table.texts(image_column(table, self._options))
        if any(map(has_image_suffix, ids)):
            return True
        columns = [set(table.texts(at)) for at in range(len(table.header))]
        distinct = [cells for cells in columns if len(cells) == len(ids)]
        if any(cells <= self._found.folder_names for cells in distinct):
            return False
        if table.format != "list":
            return True
        is_class_list = 1 < len(distinct) == len(columns)
        if all(map(str.isdigit, ids)) and (is_class_list or not says_labels(Path(table.name).name)):
            return False
        known = sum(name.rpartition("/")[2] in self._names for name in ids)
        return 2 * known > len(ids) or self._options.image_folder is not None

    def _read(self, file: Path, table: Table) -> Listing:
        folders = folders_between(self._found.root, file)
        listing = _listing(table, file.parents[: len(folders) + 1], self._locate, self._options)
        # A table's name gives its split, or else the folder that it lies in.
        classes = listing.classes
        names = [] if listing.lacking else [name for name in folders if [name] != classes]
        split = split_of(file.stem) or next(iter(splits_among(names).values()), "")
        listing.is_declared = table.is_export or says_labels(file.name) or bool(split)
        if table.format == "list" and not table.is_export:
            self._doubt_labels(listing)
        listing.entries = [entry._replace(split=entry.split or split) for entry in listing.entries]
        _split_as_folders_are(listing, self._found.root, self._options)
        return listing

    def _doubt_labels(self, listing: Listing) -> None:
        """With no header, the word beside a path may be a split's number or a checksum."""
        file, classes = listing.file, listing.classes
        if says_split(file.stem) and not (splits_among([file.stem]) or "splits" in listing.columns):
            raise DikiError(f"{file} may give splits by number. Write train, val or test in it.")
        is_known = listing.is_declared or not self._found.folder_names.isdisjoint(classes)
        if len(classes) in (1, len(listing.entries)) and not is_known:
            cells = [";".join(entry.labels or ()) for entry in listing.entries]
            listing.unread[listing.columns.pop("labels", "")] = cells
            listing.entries = [entry._replace(labels=None) for entry in listing.entries]
            listing.lacking = f"{file} has no header. If it holds the labels, give it by itself."


def _table(file: Path, options: ReadOptions, names: Collection[str] = ()) -> Table:
    def is_data(cell: str) -> bool:
        is_named = has_image_suffix(cell) or cell.rpartition("/")[2] in names
        return is_named or bool(on_disk(Path(options.image_folder or file.parent), cell))

    # A number names a column of a list, so a cell that holds one is no header.
    headers = {
        part: [it for it in its if not it.isdigit()] for part, its in headers_for(options).items()
    }
    return read_table(file, headers, is_data)


def _listing(
    table: Table, folders: Sequence[Path], locate: Locator, options: ReadOptions
) -> Listing:
    """Read a table's rows, find their images, and join the rows of each image."""
    listing = read_columns(table, image_column(table, options), options)
    if not options.multi_label:  # too many classes are refused before any image is sought
        LabelledSet.of(table.name, [], [listing.classes])
    written = [entry.image for entry in listing.entries]
    if not any(isinstance(image, bytes) for image in written):
        locate(listing, folders)
    rows: dict[tuple[str, Path], Entry] = {}
    for row, entry in enumerate(listing.entries):
        if (first := rows.setdefault((entry.split, entry.image), entry)) is entry:
            continue
        labels = first.labels if entry.labels is None else (*(first.labels or ()), *entry.labels)
        both = first._replace(labels=labels, group=first.group or entry.group)
        if labels and len(both.keys) > 1 and not options.multi_label:
            raise DikiError(
                f"{table.place(row)}: {written[row]!s:.200} is labelled both {labels[0]!r} and "
                f"{labels[-1]!r}. Keep one row. {MULTI_LABEL_HINT}"
            )
        rows[entry.split, entry.image] = both
        listing.may_part &= len(both.keys) < 2
    if not listing.lacking:  # or else its rows stay in step with its unread columns
        listing.entries = list(rows.values())
    return listing


def _split_as_folders_are(listing: Listing, root: Path, options: ReadOptions) -> None:
    """Where a table gives no splits, and its images lie in `train/` and `test/`, take those."""
    is_open = all(isinstance(it.image, Path) and not it.split for it in listing.entries)
    if options.split_column or not is_open:
        return
    folders = [folders_between(root, entry.image) for entry in listing.entries]
    named = splits_among({name for its in folders for name in its} - {*listing.classes})
    splits = [next((named[name] for name in its if name in named), "train") for its in folders]
    if len({*named.values()}) > 1 and not listing.lacking:
        pairs = zip(listing.entries, splits, strict=True)
        listing.entries = [entry._replace(split=split) for entry, split in pairs]
        listing.notes.append(
            f"The images of {listing.name} are split as their folders are: {listed(sorted(named))}."
            f" To use them all, give --split-column {NO_COLUMN}."
        )
