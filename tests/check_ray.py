"""Run the manual's recipe on a local Ray cluster, kill a worker, and expect the serial answers."""

import os
import re
import tempfile
import threading
import time
from contextlib import chdir, suppress
from pathlib import Path

os.environ["RAY_USAGE_STATS_ENABLED"] = "0"

import numpy as np
import pandas as pd
import psutil
import ray
import tiny

from diki import Bank

MANUAL = Path(__file__).parents[1] / "docs/batches.md"


def kill_a_worker(killed):
    """Wait until the first rows are written, and kill a worker that is busy with others."""
    while not killed:
        time.sleep(0.05)
        for process in psutil.Process().children(True) if any(Path().glob("scores/*")) else ():
            with suppress(psutil.Error):
                if re.search(r"MapBatches\(Score\).*submit", " ".join(process.cmdline())):
                    process.kill()
                    killed.append(process.pid)
                    return


def check(folder):
    bank = Bank.create(folder / "bank", backbone=tiny.save_siglip(folder / "model"))
    bank.learn(tiny.pairs("cold"), task="steel", method="ridge")
    bank.export("steel", "steel.safetensors")
    archive = tiny.write_folders(folder / "archive", tiny.pairs("cold", 3000, seed=1))
    (archive / "blue/broken.png").write_text("no image")
    expected = pd.DataFrame(bank.predict(archive)).set_index("image")

    # Each worker takes one, and reading and writing need some too.
    ray.init(num_cpus=4, include_dashboard=False)
    threading.Thread(target=kill_a_worker, args=[killed := []], daemon=True).start()
    exec(re.search(r"```python\n(.*?)```", MANUAL.read_text("utf-8"), re.DOTALL)[1], {})
    ray.shutdown()

    found = pd.read_parquet("scores").set_index("image")
    assert killed and sorted(found.index) == sorted(expected.index)
    found = found.loc[expected.index]
    for column in ("label", "version", "error"):
        assert [*found[column].fillna("")] == [*expected[column].fillna("")]
    gap = np.nanmax(np.abs(found.score.to_numpy(float, na_value=np.nan) - expected.score))
    assert gap < 0.02
    print(f"{len(found)} rows, with a worker killed. The scores differ by at most {gap:.1g}.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary, chdir(temporary):
        check(Path(temporary).resolve())
