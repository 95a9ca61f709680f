"""Times whole commands, with the peak memory of all the processes behind them."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

import surg  # noqa: F401  (children inherit its quiet settings)

ROOT = Path(__file__).parents[1]
SECONDS_BETWEEN_MEMORY_SAMPLES = 4.0  # reading the page tables takes CPU time from the subject


@dataclass(frozen=True)
class Measured:
    started: float  # Unix time
    seconds: float
    peak_gb: float  # proportional set size: shared pages count once
    output: str

    def figures(self):
        return {"started": self.started, "seconds": self.seconds, "peak_gb": self.peak_gb}

    def json(self):
        """Return the last JSON object that starts a line of the output."""
        return json.JSONDecoder().raw_decode(self.output[f"\n{self.output}".rindex("\n{") :])[0]


def measure(*words, also: int | None = None, **variables) -> Measured:
    """Run and time a command. `also` is another process to count, such as a cluster's head."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path} | {k: str(v) for k, v in variables.items()}
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        started, peak = time.time(), 0
        process = subprocess.Popen(
            list(map(str, words)), stdout=output, stderr=errors, env=environment, cwd=ROOT
        )
        pause = 0.2
        while True:
            try:
                process.wait(pause)
                break
            except subprocess.TimeoutExpired:
                peak = max(peak, sum(process_tree_bytes(pid) for pid in (process.pid, also) if pid))
                pause = min(2 * pause, SECONDS_BETWEEN_MEMORY_SAMPLES)
        seconds = time.time() - started
        output.seek(0)
        errors.seek(0)
        if process.returncode:
            sys.exit(f"{words} failed:\n{output.read()[-3000:]}\n{errors.read()[-3000:]}")
        return Measured(started, seconds, peak / 1e9, output.read())


def process_tree_bytes(pid: int) -> int:
    total = 0
    with suppress(psutil.Error):
        parent = psutil.Process(pid)
        for process in [parent, *parent.children(recursive=True)]:
            with suppress(psutil.Error):
                total += process.memory_full_info().pss
    return total
