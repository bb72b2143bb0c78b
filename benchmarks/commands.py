"""Many `diki` commands, one a core, that can be stopped and taken up again.

Each command's output is kept, and all share one cache of features, so that twelve gates on one
test set cost one pass and not twelve.
"""

import io
import os
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from multiprocessing import get_context

import torch

from diki.bench.cache import key_of
from diki.cli import app
from diki.store.atomic import write_whole


class Commands:
    def __init__(self, work):
        work.mkdir(parents=True, exist_ok=True)
        self.work = work
        workers = min(os.cpu_count(), 8)
        self.pool = ProcessPoolExecutor(workers, get_context("spawn"), torch.set_num_threads, (1,))

    def run(self, commands):
        """The standard output of each command, which is a list of arguments."""
        cache = ["--cache", self.work / "features"]
        commands = [list(map(str, [*command, *cache])) for command in commands]
        files = [self.work / "outputs" / key_of(command) for command in commands]
        return list(self.pool.map(_output, commands, files))


def _output(arguments, file):
    if not file.exists():
        with redirect_stdout(io.StringIO()) as output:
            app(arguments, standalone_mode=False)
        write_whole(file, output.getvalue().encode())
    return file.read_text()
