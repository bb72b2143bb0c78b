"""What the scripts here share: their figures go to results/, each with its hardware."""

import argparse
import json
import logging
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean

import psutil

from diki import Bank
from diki.backbone.hardware import Hardware
from diki.bench.machine import describe_machine
from diki.store.atomic import write_whole

DIKI = [sys.executable, "-m", "diki"]


def record(file, check, figures, hardware):
    """Add to a check's figures. Those of another machine or precision are replaced."""
    path = Path(__file__).parent / "results" / f"{file}.json"
    results = json.loads(path.read_text()) if path.exists() else {}
    machine = describe_machine(hardware) | {"precision": hardware.precision}
    earlier = results.get(check, {})
    rounded = json.loads(json.dumps(figures), parse_float=lambda text: round(float(text), 3))
    kept = earlier if earlier.get("hardware") == machine else {}
    results[check] = kept | rounded | {"hardware": machine}
    write_whole(path, json.dumps(results, indent=1).encode() + b"\n")
    print(check, json.dumps(rounded), flush=True)


def run_checks(file, about, checks, names):
    """A script whose checks are the methods of `checks(data, bank)`, on one cached bank."""
    parser = argparse.ArgumentParser(description=about.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("checks", nargs="*", help=f"any of: {', '.join(names)}")
    given = parser.parse_args()
    logging.getLogger("diki").setLevel(logging.ERROR)
    make = Bank.open if (given.work / "bank").exists() else Bank.create
    ready = checks(given.data.resolve(), make(given.work / "bank", cache=given.work / "cache"))
    for name in given.checks or names:
        record(file, name, getattr(ready, name)(), Hardware.choose())


def percent(outcomes):
    return 100 * fmean(map(float, outcomes))


def with_mean(by_task):
    return {"mean": fmean(by_task.values())} | by_task


def run_measured(command):
    """Its seconds, and its peak memory in MB, which is read a hundred times a second."""
    started, peak = time.perf_counter(), 0
    process = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while process.poll() is None:
        peak = max(peak, process.memory_info().rss)
        time.sleep(0.01)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return time.perf_counter() - started, peak // 2**20


def alone(function, *arguments):
    """In a new process, so that its peak memory is its own."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()
