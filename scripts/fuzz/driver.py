"""A seeded mutation fuzzer that reports every exception other than `JudgeError`."""

import argparse
import logging
import random
import sys
import time
import traceback
from collections.abc import Callable, Sequence

from judge_core.errors import JudgeError

SYNTAX_TOKENS = (
    *(bytes([byte]) for byte in b"\"',;:\t\r\n\0\xff[]{}&*#-\\ "),
    *(b"null", b"true", b"NaN", b"-1", b"0.5", b"1e999", b"9" * 30, b"[]", b"{}", b'""'),
    *(b"\\ud83d", b"\xef\xbb\xbf", "\u2028".encode(), b"[" * 2000),
)


def mutate_bytes(data: bytes, corpus: Sequence[bytes], rng: random.Random) -> bytes:
    """Replace one to four spans of `data` by a syntax token, a corpus span, a byte or nothing."""
    for _ in range(rng.randint(1, 4)):
        start = rng.randint(0, len(data))
        end = start + rng.choice([0, 1, 2, 4, 8, 32])
        source = rng.choice(corpus)
        offset = rng.randint(0, len(source))
        span = source[offset : offset + rng.randint(1, 40)]
        replacement = rng.choice([rng.choice(SYNTAX_TOKENS), span, rng.randbytes(1), b""])
        data = data[:start] + replacement + data[end:]
    return data


def run_fuzzer(run_case: Callable[[random.Random], object]) -> None:
    """Call `run_case` for the CPU seconds on the command line, and exit with 1 if it crashed.

    Args:
        run_case: Builds one input from the generator and passes it to the parser. Case N gets
            `random.Random(N)`, so `--first-seed N` reproduces it.
    """
    parser = argparse.ArgumentParser(description=sys.modules["__main__"].__doc__)
    parser.add_argument("seconds", type=float)
    parser.add_argument("--first-seed", type=int, default=0)
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    crash_sites = set()
    seed, rejected_count = arguments.first_seed, 0
    deadline = time.process_time() + arguments.seconds
    while time.process_time() < deadline:
        try:
            run_case(random.Random(seed))
        except JudgeError:
            rejected_count += 1
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            if (site := (frame.filename, frame.lineno)) not in crash_sites:
                crash_sites.add(site)
                print(f"Seed {seed}:", *traceback.format_exception(error, limit=-4), flush=True)
        seed += 1
    case_count = seed - arguments.first_seed
    print(f"{case_count:,} cases, {rejected_count:,} rejected, {len(crash_sites)} crash sites")
    sys.exit(bool(crash_sites))
