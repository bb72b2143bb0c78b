"""What the scripts here share: their figures go to results/, each with its hardware."""

import json
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from diki.bench.machine import describe_machine
from diki.store.atomic import write_whole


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


def alone(function, *arguments):
    """In a new process, so that its peak memory is its own."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()
