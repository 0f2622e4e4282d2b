"""Timing, peak memory, and the rows of the result table."""

import multiprocessing
import os
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from unittest import mock

import torch

TABLE_HEADER = (
    "| Task | Rows | Baseline | judgesmith | Baseline time | Speedup | Notes |\n" + "|---" * 7 + "|"
)


def measure_time(function):
    """Call `function`, and return the elapsed seconds and its result."""
    start_time = _read_clock()
    result = function()
    return _read_clock() - start_time, result


def run_in_subprocess(function, *arguments):
    """Call `function` in a new process, and return its result and peak memory in GB."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measure_peak_memory, function, *arguments).result()


@contextmanager
def use_default_openmp():
    """Give new processes OpenMP's defaults, which are faster on an idle machine than ours."""
    with mock.patch.dict(os.environ):
        for name in ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT"):
            os.environ.pop(name, None)
        yield


run_baseline = use_default_openmp()(run_in_subprocess)


def compute_max_difference(actual, expected):
    """Return the largest absolute difference between two lists of probability rows."""
    rows = zip(actual, expected, strict=True)
    return max(abs(p - q) for first, second in rows for p, q in zip(first, second, strict=True))


def print_row(task, rows, baseline_name, seconds, baseline_seconds, note=""):
    """Print a row of the table."""
    time_digits = 2 if seconds < 2 else 1
    ratio = baseline_seconds / seconds
    times = [f"{value:.{time_digits}f} s" for value in (seconds, baseline_seconds)]
    cells = [task, rows, baseline_name, *times, f"**{ratio:.{2 if ratio < 2 else 1}f}x**"]
    print(f"| {' | '.join(cells)} | {note} |", flush=True)


def _read_clock():
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def _measure_peak_memory(function, *arguments):
    # cuDNN's attention recompiles for every sequence length, which would slow the baselines.
    torch.backends.cuda.enable_cudnn_sdp(False)
    result = function(*arguments)
    if torch.cuda.is_available():
        return result, torch.cuda.max_memory_reserved() / 1e9
    return result, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
