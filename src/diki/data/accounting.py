"""The rule by which a folder is read: exactly one reading must account for all that is in it.

A reading rests on the folders' names, or on the label files of one format. It takes in each other
label file that agrees with it, for the splits and groups that this adds. Whatever it cannot take
in is a doubt.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import combinations
from pathlib import Path

from diki.data.columns import corresponds
from diki.data.formats.folders import read_layouts
from diki.data.inventory import Inventory, folders_between
from diki.data.label_files import LabelFiles
from diki.data.labels import number_key
from diki.data.names import (
    containers_among,
    is_series,
    says_notes,
    split_of,
    splits_among,
    unlabelled_among,
)
from diki.data.reading import Entry, Listing, Reading, ReadOptions
from diki.data.sorted_index import INDEX
from diki.errors import DikiError, listed

_MOST_LINES = 8
_FEW_ROWS = 5


def read_folder(root: Path, options: ReadOptions) -> Reading:
    return account_for(Inventory(root, videos=options.every is not None), options)


def account_for(found: Inventory, options: ReadOptions) -> Reading:
    root, files = found.root, LabelFiles(found, options)
    format = "class-folders" if (root / INDEX).is_file() else options.data_format
    readings = _readings(found, files, replace(options, data_format=format))
    complete = [reading for reading in readings.values() if not reading.doubts]
    # The first has taken in every label file, so only another layout can differ from it.
    is_one = bool(complete) and not any(reading.folders for reading in complete[1:])
    if chosen := readings.get(f"--data-format {format}") or (complete[0] if is_one else None):
        return _with_the_rest(chosen, found, files)
    if readings:
        raise DikiError(_refusal(root, readings, files))
    if reasons := [*files.faults.values(), *filter(None, (it.lacking for it in files.listings))]:
        raise DikiError("\n".join(map(str, reasons[:_MOST_LINES])))
    if options.data_format:
        raise DikiError(f"{root} is not in the format {format!r}. Leave --data-format out.")
    return _with_the_rest(Reading(""), found, files)


def _readings(found: Inventory, files: LabelFiles, options: ReadOptions) -> dict[str, Reading]:
    """Make every reading that is worth offering, under the words that pick it."""
    layouts = [] if options.expects_table and files.listings else read_layouts(found, options)
    by_format = defaultdict(list)
    for listing in files.listings:
        if listing.labelled and options.data_format in (None, listing.format):
            by_format[listing.format].append(listing)
    offered = [layout for layout in layouts if not layout.doubts]
    if not offered:  # beside a label file, `images/` and `train/` are just where the images lie
        has_files = files.listings or files.faults
        offered = [it for it in layouts if options.data_format or not has_files or _named(it)]
    readings = {f"--data-format {it.format}": _accounting(it, files) for it in offered}
    for format, listings in by_format.items():
        offers, dispute = {f"--data-format {format}": listings}, _dispute(listings)
        if dispute or format in files.broken_formats:
            offers = {f"Give {it.name} in its place": [it] for it in listings}
        for words, own in offers.items():
            reading = _accounting(_joined(Reading(format), own), files)
            for layout in layouts:
                reading.doubts += _beside_folders(reading, layout, found.root)
            reading.doubts = reading.doubts or [dispute] * bool(dispute)
            if own is not listings:  # given by itself, a file takes in no other
                reading.entries = own[0].entries
            readings[words] = reading
    return readings


def _accounting(base: Reading, files: LabelFiles) -> Reading:
    """Take into a reading the label files that fit it, and doubt it for the others."""
    said = {entry.image: entry for entry in base.entries}
    doubts, fitting = [*base.doubts, *(f"{file.name} is not read" for file in files.faults)], []
    is_vague = bool(base.folders) and (is_series(base.classes) or not _named(base))
    plain = splits_among([listing.file.stem for listing in files.listings])
    for other in (listing for listing in files.listings if listing not in base.listings):
        ours = [said.get(entry.image, Entry(entry.image, None)) for entry in other.entries]
        doubt = (_suspicion if other.lacking else _objection)(base, ours, other, is_vague)
        if not doubt and split_of(other.file.stem) and other.file.stem not in plain:
            pairs = zip(other.entries, ours, strict=True)
            if any(own.labels and it.split != own.split for it, own in pairs):
                doubt = "may list a split, as its name says, or something else"
        if doubt:
            doubts.append(f"{other.file.name} {doubt}")
        else:
            fitting.append(other)
    if is_vague and files.unopened:
        doubts.append(f"files such as {files.unopened[0].name} may hold the labels")
    if not fitting:
        return replace(base, doubts=doubts)
    if dispute := _dispute([*base.listings, *fitting], {it.image for it in base.labelled}):
        return replace(base, doubts=[*doubts, dispute])
    return replace(_joined(base, fitting), doubts=doubts)


def _objection(base: Reading, ours: list[Entry], other: Listing, is_vague: bool) -> str:
    """Say which labels of a file a reading does not account for. `ours` has its entry for each."""
    pairs = [pair for pair in zip(other.entries, ours, strict=True) if pair[0].labels is not None]
    both = [(it, own) for it, own in pairs if own.labels is not None]
    is_numbering = base.folders and not is_vague and all(map(str.isdigit, other.classes))
    if not (is_numbering and corresponds([it.keys for it, _ in both], [it.keys for _, it in both])):
        for it, own in (pair for pair in both if pair[0].keys != pair[1].keys):
            theirs, labels = listed(it.labels or ()), listed(own.labels or ())
            return f"labels {getattr(it.image, 'name', 'an image')} {theirs}, not {labels}"
    # A table may label a split that has no labels otherwise, with the same classes.
    if further := [(it.split or own.split, it.keys) for it, own in pairs if own.labels is None]:
        taken, keys = {"", *(it.split for it in base.labelled)}, {*map(number_key, base.classes)}
        is_alike = other.is_declared and any(its & keys for _, its in further)
        if any(split in taken for split, _ in further) or not is_alike or "score" in other.unread:
            return f"labels {len(further)} other images"
    return ""


def _suspicion(base: Reading, ours: list[Entry], other: Listing, is_vague: bool) -> str:
    """Name the columns that may hold labels, in a table in which none was found."""
    known = {name for listing in base.listings for name in listing.unread}
    columns = {
        name: cells
        for name, cells in other.unread.items()
        if any(cells) and name not in known and not says_notes(name)
    }
    if not any(entry.labels for entry in ours):
        is_meant = other.is_declared and any(entry.split != "test" for entry in other.entries)
        is_meant |= other.format == "list"
        labels = {*base.classes} if columns else set()
        names = [name for name, its in columns.items() if is_meant or {*its} & labels]
    else:
        classes = [entry.keys for entry in ours]
        names = [
            name
            for name, cells in columns.items()
            if base.folders and 1 < len({*cells}) < max(len(cells), _FEW_ROWS)  # or each is unique
            if any(number_key(cell) not in keys for cell, keys in zip(cells, classes, strict=True))
            if is_vague or not corresponds(cells, classes)
        ]
    return f"may have labels under {listed(names)}" * bool(names)


def _beside_folders(tables: Reading, layout: Reading, root: Path) -> list[str]:
    """Say what the folders' names hold that a reading by tables does not account for."""
    said = {entry.image: entry for entry in tables.entries}
    keys = {*map(number_key, tables.classes)}
    classes, named = layout.classes, {*map(number_key, _named(layout))}
    is_shared = not named.isdisjoint(keys)
    for entry in layout.labelled:
        own, its = said.get(entry.image), entry.keys
        if not its <= named:
            continue
        if own is None and len(classes) > 1:
            return [f"it leaves out images such as {entry.image.relative_to(root)}"]
        if own and own.labels and is_shared and not its <= own.keys:
            return [f"{entry.image.relative_to(root)} lies in the folder of another class"]
    is_stored = containers_among(folders_between(root, layout.labelled[0].image))
    if layout.doubts or is_stored or is_series(classes) or is_shared:
        return []
    if not any(listing.is_declared for listing in tables.listings):
        return [f"the folders {listed(classes, 3)} may be the classes"]
    name = tables.listings[0].file.name
    tables.notes.append(f"The classes of {root} are those of {name}, not its folders.")
    return []


def _named(layout: Reading) -> set[str]:
    """Give the folders whose names may be classes: neither `images` nor `train` beside `test`."""
    splits = splits_among(names := layout.classes)
    return {*names} - {*containers_among(names), *(splits if len(splits) > 1 else ())}


def _dispute(listings: Sequence[Listing], settled: Collection[Path] = ()) -> str:
    """Say how label files contradict each other, in a label or in the images of a split."""
    said: dict[Path, tuple[Entry, Listing]] = {}
    lists: dict[tuple[str, bool], dict[Path, set[Path]]] = defaultdict(lambda: defaultdict(set))
    for listing, file in ((listing, listing.file) for listing in listings):
        for entry in listing.entries:
            if entry.split or not listing.lacking:
                lists[entry.split, bool(listing.lacking)][file].add(entry.image)
            if entry.labels is not None and entry.image not in settled:
                first, other = said.setdefault(entry.image, (entry, listing))
                if first.keys != entry.keys:
                    return f"{other.file.name} and {file.name} label an image differently"
    for by_name in lists.values():
        for (one, ours), (two, theirs) in combinations(by_name.items(), 2):
            are_shards = one.parent != two.parent or is_series([one.stem, two.stem])
            if ours != theirs and not (are_shards and ours.isdisjoint(theirs)):
                return f"{one.name} and {two.name} list different images for one split"
    return ""


def _joined(base: Reading, listings: Sequence[Listing]) -> Reading:
    """Add what label files say. The first labels count, and a table's split beats a folder's."""
    said = {entry.image: entry for entry in base.entries}
    splits: dict[Path, dict[str, None]] = defaultdict(dict)  # a table may put an image in two
    listings = [*base.listings, *listings]
    for listing in listings:
        for entry in listing.entries:
            if entry.image in said or not listing.lacking:
                first = said.get(entry.image, entry)
                labels = entry.labels if first.labels is None else first.labels
                said[entry.image] = first._replace(labels=labels, group=first.group or entry.group)
            if entry.split:
                splits[entry.image][entry.split] = None
    entries = [it._replace(split=s) for it in said.values() for s in splits[it.image] or [it.split]]
    notes = dict.fromkeys([*base.notes, *(note for it in listings for note in it.notes)])
    return replace(base, entries=entries, listings=listings, notes=[*notes])


def _refusal(root: Path, readings: dict[str, Reading], files: LabelFiles) -> str:
    offers = [
        f"  {words}: {len(it.labelled)} images of {listed(sorted(it.classes), 3)}."
        + f" But {'; '.join([*dict.fromkeys(it.doubts)][:3])}." * bool(it.doubts)
        for words, it in readings.items()
    ]
    lacking = (it.lacking for it in files.listings if it.lacking and it.unread)
    strays = [] if files.listings else files.strays[:1]
    reasons = [*map(str, [*files.faults.values(), *lacking] or strays)]
    start = f"No one reading accounts for all of {root}. Mend what is named, or pick a reading:"
    return "\n".join([start, *offers[:_MOST_LINES], *reasons[:_MOST_LINES]])


def _with_the_rest(reading: Reading, found: Inventory, files: LabelFiles) -> Reading:
    """Name all that a reading leaves out, with the reason."""
    known = {str(entry.image) for entry in reading.entries}.union(*reading.left_out.values())
    waiting, reasons = unlabelled_among(found.folder_names), dict(found.unusable)
    for image in (image for image in found.images if str(image) not in known):
        folders = folders_between(found.root, image)
        if names := waiting.intersection(folders):
            reasons[image] = f"{min(names)!r} means no label; rename it if it is a class"
        elif reading.listings and not reading.folders:
            reasons[image] = "no table labels them"
        else:
            reasons[image] = "they lie in no split" if folders else "they lie in no class folder"
    unused = [it.file for it in files.listings if it not in reading.listings]
    reasons |= dict.fromkeys([*files.faults, *unused], "another reading was picked")
    for file, reason in reasons.items():
        if str(file) not in known:
            reading.left_out.setdefault(reason, []).append(str(file))
    if not reading.format and files.strays:
        reading.notes.append(str(files.strays[0]))
    return reading
