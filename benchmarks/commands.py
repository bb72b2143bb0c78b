"""Many `diki` commands, one a core, that can be stopped and taken up again.

Each command's output is kept. So is each image's frozen pass, which depends on its pixels alone,
so that twelve gates on one test set cost one pass and not twelve.
"""

import io
import os
import sqlite3
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from multiprocessing import get_context

import torch

from diki.bench.cache import key_of
from diki.cli import app
from diki.learning import encoding, examples
from diki.learning.encoding import Features, frozen_pass
from diki.learning.intake import digest
from diki.store.atomic import write_whole


class Commands:
    def __init__(self, work):
        work.mkdir(parents=True, exist_ok=True)
        self.work = work
        workers = min(os.cpu_count(), 8)
        self.pool = ProcessPoolExecutor(workers, get_context("spawn"), _remember_passes, (work,))

    def run(self, commands):
        """The standard output of each command, which is a list of arguments."""
        commands = [list(map(str, command)) for command in commands]
        files = [self.work / "outputs" / key_of(command) for command in commands]
        return list(self.pool.map(_output, commands, files))


def _output(arguments, file):
    if not file.exists():
        with redirect_stdout(io.StringIO()) as output:
            app(arguments, standalone_mode=False)
        write_whole(file, output.getvalue().encode())
    return file.read_text()


def _remember_passes(work):
    torch.set_num_threads(1)
    store = sqlite3.connect(work / "passes.sqlite", timeout=600, isolation_level=None)
    store.execute("CREATE TABLE IF NOT EXISTS passes (key TEXT PRIMARY KEY, features BLOB)")

    def find(key):
        return store.execute("SELECT features FROM passes WHERE key = ?", [key]).fetchone()

    def remembered(tower, pixels):
        keys = [f"{tower.positions.dtype} {digest(image.numpy())}" for image in pixels]
        if new := [row for row, key in enumerate(keys) if not find(key)]:
            found = frozen_pass(tower, pixels[new])
            for row, both in zip(new, torch.cat([found.embedding, found.texture], 1), strict=True):
                entry = [keys[row], both.numpy().tobytes()]
                store.execute("INSERT OR IGNORE INTO passes VALUES (?, ?)", entry)
        content = bytearray().join(find(key)[0] for key in keys)
        both = torch.frombuffer(content, dtype=torch.float32).view(len(keys), -1)
        return Features(*both.tensor_split([tower.features], 1))

    encoding.frozen_pass = examples.frozen_pass = remembered
