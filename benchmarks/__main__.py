"""Runs the named benchmarks, or all of them: python -m benchmarks [NAME...] [--OPTION=VALUE...]"""

import subprocess
import sys
from collections.abc import Sequence
from importlib import import_module

import uvloop

from .comparison import ComparisonError, compare_benchmark, provide_interpreter
from .options import get_option, get_run_count, get_seed

_NAMES = (
    *("mixed", "placement", "shapes", "growth", "churn", "latency", "recovery", "policy"),
    *("quality", "reads", "streams", "interfaces", "limits", "audit", "recovery_testing"),
    *("dashboard", "dashboard_cost", "short_jobs", "agents", "failover", "kubernetes", "soak"),
)


def _run_in_this_process(name: str) -> None:
    module = import_module(f"{__package__}.{name}")
    print(f"\n{name}: {module.__doc__}\n", flush=True)
    uvloop.run(module.main())


def _run_in_subprocesses(names: Sequence[str], flags: Sequence[str]) -> list[str]:
    """Return the names that failed. A missing dependency of one does not stop the others."""
    return [n for n in names if subprocess.call([sys.executable, "-m", "benchmarks", n, *flags])]


def _run_comparisons(names: Sequence[str], flags: Sequence[str], baseline: str) -> list[str]:
    """Return the names that failed."""
    run_count, failed_names = get_run_count(), []
    flags = [flag for flag in flags if not flag.startswith("--against=")]
    flags.append(f"--seed={get_seed()}")
    with provide_interpreter(baseline) as interpreter:
        for name in names:
            try:
                compare_benchmark(name, flags, baseline, interpreter, run_count)
            except ComparisonError as error:
                print(error, file=sys.stderr)
                failed_names.append(name)
    return failed_names


def main() -> None:
    flags = [argument for argument in sys.argv[1:] if argument.startswith("-")]
    names = [argument for argument in sys.argv[1:] if argument not in flags] or _NAMES
    if unknown := set(names).difference(_NAMES):
        sys.exit(f"there is no benchmark {unknown.pop()}: choose from {', '.join(_NAMES)}")
    if baseline := get_option("against", ""):
        try:
            failed_names = _run_comparisons(names, flags, baseline)
        except ComparisonError as error:
            sys.exit(str(error))
    elif len(names) == 1:
        _run_in_this_process(names[0])
        return
    else:
        failed_names = _run_in_subprocesses(names, flags)
    if failed_names:
        sys.exit(f"these benchmarks failed: {', '.join(failed_names)}")


main()
