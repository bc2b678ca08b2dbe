"""Command-line options of the benchmarks."""

import secrets
import sys
from functools import cache

LARGE, SMALL = "--large" in sys.argv, "--small" in sys.argv
SCALES = (1, 10) if LARGE else (1,)


def get_option(name: str, default: object) -> str:
    """Return the value of `--name=value`, or `default` as a string."""
    values = dict(argument.partition("=")[::2] for argument in sys.argv[1:])
    return values.get(f"--{name}", str(default))


@cache
def get_seed() -> int:
    """Return `--seed=N`, or else a random seed, which prevents tuning to one workload."""
    seed = int(get_option("seed", secrets.randbelow(10**6)))
    print(f"seed {seed}")
    return seed


def get_run_count() -> int:
    """Return `--runs=N`, the number of runs of which the median is reported."""
    text = get_option("runs", 3)
    if not text.isdecimal() or int(text) < 1:
        sys.exit(f"--runs must be a positive integer, not {text!r}")
    return int(text)


def scale_count(count: int, minimum: int = 1) -> int:
    """Return `count` multiplied by `--scale=FACTOR`, and at least `minimum`."""
    return max(minimum, round(count * float(get_option("scale", 1))))


def is_selected(case_name: str) -> bool:
    """Return whether `case_name` contains one of the texts in `--only=TEXT,TEXT`, if it is set."""
    return any(text in case_name for text in get_option("only", "").split(","))


def get_clew_interpreter() -> str:
    """Return `--python=PATH`, the interpreter whose installation of Clew is measured."""
    return get_option("python", sys.executable)


def get_clew_command() -> tuple[str, ...]:
    return (get_clew_interpreter(), "-P", "-m", "clew.service.cli")
