"""The command line: parse, call, show. Each command imports torch only once it runs."""

import io
import logging
import os
import sys
from typing import Annotated

import typer

from diki import __version__
from diki.cli import answering, bench, demo, learning, reviewing, serve, versions
from diki.cli.terminal import WarningHandler, show_error
from diki.errors import DikiError, UsageError, is_out_of_memory

app = typer.Typer(
    help="Teach a frozen vision-language model one image-classification task after another.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    reviewing.inspect,
    learning.learn,
    learning.update,
    learning.train,
    versions.history,
    versions.undo,
    answering.predict,
    reviewing.evaluate,
    reviewing.audit,
    answering.suggest,
    learning.tasks,
    learning.remove,
    answering.explain,
    reviewing.export,
    serve.serve,
    demo.demo,
):
    app.command()(command)
app.add_typer(bench.app, name="bench")


def _show_version(asked: bool) -> None:
    if asked:
        print(f"diki {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    pass


def main() -> None:
    logger, handler = logging.getLogger("diki"), WarningHandler()
    logger.addHandler(handler)
    logging.getLogger("tifffile").setLevel(logging.CRITICAL)  # its notes name no file
    if isinstance(sys.stdout, io.TextIOWrapper):  # a label may not fit the console's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    if int(os.environ.get("RANK", 0)) and "LOCAL_RANK" in os.environ:
        # Under torchrun every process has the same things to say.
        sys.stdout = open(os.devnull, "w")  # noqa: PTH123, SIM115
        handler.setLevel(logging.ERROR)
    try:
        try:
            app(prog_name="diki")
        finally:
            sys.stdout.flush()  # so that a full disk is reported here, not as Python exits
    except Exception as error:
        if (message := _explain(error)) is None:
            raise
        show_error(message)
        _drop_unwritten_output()
        sys.exit(2 if isinstance(error, UsageError) else 1)
    finally:
        logger.removeHandler(handler)


def _explain(error: Exception) -> str | None:
    """Word an error for the user, or return None if it can only be a bug."""
    if isinstance(error, DikiError):
        return str(error)
    if is_out_of_memory(error):
        return "There is not enough memory. Free some, raise the limit, or give a smaller input."
    if not isinstance(error, OSError) or not error.strerror:
        return None
    if error.filename:
        return f"Cannot use {error.filename} ({error.strerror}). Check its path and permissions."
    return f"Input or output failed ({error.strerror}). Check the disk or pipe that it goes to."


def _drop_unwritten_output() -> None:
    """Discard unwritable output, or Python would retry it at exit and print the failure."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
