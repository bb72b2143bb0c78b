"""The `diki bench` commands: list, data, run, study and report."""

import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option, Typer

from diki.cli import options
from diki.cli.terminal import printable, progress_display, show_table
from diki.errors import DikiError, UsageError

if TYPE_CHECKING:
    from diki.bench.runner import Bench

app = Typer(help="Compare methods under one protocol.", no_args_is_help=True, rich_markup_mode=None)

ProtocolName = Annotated[
    str, Argument(metavar="PROTOCOL", help="A name from `diki bench list`, or a TOML file.")
]
Root = Annotated[Path, Option("--data", metavar="ROOT", help="The folder that holds the datasets.")]
Out = Annotated[Path, Option("--out", metavar="DIR", help="Where results go.")]
Seeds = Annotated[
    list[int] | None,
    Option("--seed", min=0, max=2**31, metavar="N", help="Repeat it for several. [default: 0]"),
]


@app.command("list")
def list_all() -> None:
    """List the protocols, methods and studies."""
    from diki.bench.protocol import built_in_protocols, load_protocol
    from diki.bench.registry import METHODS, built_in
    from diki.bench.studies.catalogue import STUDIES

    show_table(["protocol", ""], [[n, load_protocol(n).about] for n in built_in_protocols()])
    print()
    kinds = {name: built_in(name) for name in METHODS}
    rows = [[n, (k.__doc__ or "").splitlines()[0], ", ".join(k.variants)] for n, k in kinds.items()]
    show_table(["method", "", "variants"], rows)
    print()
    show_table(["study", ""], [[name, study.varies] for name, study in STUDIES.items()])


@app.command()
def data(protocol: ProtocolName, root: Root) -> None:
    """Check a protocol's data, and say what is missing or miscounted and where to get it."""
    from diki.bench.datasets.tasks import survey
    from diki.bench.protocol import load_protocol

    tasks, problems = survey(load_protocol(protocol), root)
    rows = [
        [t.name, len(t.train.classes), len(t.train), len(t.val or ()), len(t.test)] for t in tasks
    ]
    if rows:
        show_table(["task", "classes", "train", "val", "test"], rows)
    for task in tasks:
        for difference in task.differences:
            print(printable(f"{task.name} differs from the published splits: {difference}."))
    for problem in problems:
        print(printable(problem))
    if problems:
        raise DikiError(f"{len(problems)} of the tasks cannot be read.")


@app.command()
def run(
    protocol: ProtocolName,
    method: Annotated[
        list[str],
        Option(metavar="M", help="A name, NAME-VARIANT or module:Class. Repeat it for several."),
    ],
    root: Root,
    out: Out,
    variant: Annotated[str | None, Option(help="One of the method's variants.")] = None,
    changes: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="Change a setting; the run becomes a variant."),
    ] = None,
    seeds: Seeds = None,
    validate: Annotated[
        bool, Option("--validate", help="Score on validation images, to choose settings.")
    ] = False,
    backbone: options.BackboneName = None,
    device: options.Device = None,
    precision: options.Precision = None,
    batch_size: options.BatchSize = None,
) -> None:
    """Run methods through a protocol. Run it again to go on after a stop."""
    from diki.bench.registry import choose
    from diki.bench.report.entries import entries_of
    from diki.bench.report.tables import results_table

    settings = dict(map(_setting, changes or []))
    choices = [choose(name, variant, settings) for name in method]
    with _bench(protocol, root, out, backbone, validate, device, precision, batch_size) as bench:
        runs = [bench.run(choice, seed) for choice in choices for seed in seeds or [0]]
    table = results_table(entries_of(runs))
    show_table(table.header, table.rows)


@app.command()
def study(
    name: Annotated[str, Argument(help="A name from `diki bench list`.")],
    root: Root,
    out: Out,
    protocol: Annotated[
        str | None, Option(help="A smaller protocol, such as micro. [default: the study's own]")
    ] = None,
    seeds: Seeds = None,
    backbone: options.BackboneName = None,
    device: options.Device = None,
    precision: options.Precision = None,
    batch_size: options.BatchSize = None,
) -> None:
    """Run one of the paper's experiments, and write its JSON and figure."""
    from diki.bench.report.tables import study_tables
    from diki.bench.studies.catalogue import find_study
    from diki.bench.studies.running import run_study

    chosen = find_study(name)
    protocol = protocol or chosen.protocol
    hardware = (device, precision, batch_size)
    with _bench(protocol, root, out, backbone, chosen.validate, *hardware) as bench:
        result = run_study(chosen, bench, seeds or [0])
    for table in study_tables(result):
        show_table(table.header, table.rows)
        print()
    if "caveat" in result:
        print(result["caveat"])
    print(f"Wrote {out / 'studies' / name}.json and .png")


@app.command()
def report(
    folder: Annotated[Path, Argument(metavar="DIR", help="The --out of some runs.")],
) -> None:
    """Write report.html, .md, .csv and .tex from the runs and studies in a folder."""
    from diki.bench.report.writing import write_report

    for file in write_report(folder):
        print(file)


@contextmanager
def _bench(
    protocol: str, root: Path, out: Path, backbone: str | None, validate: bool, *hardware: Any
) -> Iterator["Bench"]:
    from diki import parallel
    from diki.backbone.hardware import Hardware
    from diki.bench.protocol import load_protocol
    from diki.bench.runner import Bench

    loaded, chosen = load_protocol(protocol), Hardware.choose(*hardware)
    if chosen.precision == "int8":
        raise UsageError("Most of the benchmark's methods cannot run in int8. Use fp32 or bf16.")
    with parallel.joined(chosen.device), progress_display() as progress:
        yield Bench(
            loaded, root, out, chosen, backbone=backbone, validate=validate, progress=progress
        )


def _setting(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not equals:
        raise UsageError(f"--set takes KEY=VALUE, such as epochs=3, not {text!r}.")
    try:
        return key, tomllib.loads(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError:
        return key, value  # bare text, such as a path
