"""Placement while each view of the dashboard is open in Chromium, on the same cores."""

import shutil
from collections import Counter
from contextlib import suppress
from pathlib import Path
from random import Random
from statistics import median
from typing import NamedTuple

import psutil
from playwright.async_api import Page

from .dashboard import ROUND, VIEWS, check_page, open_large_cluster, run_churn_round, time_view_load
from .harness import BenchmarkService, print_metric
from .options import LARGE, get_option, get_seed

# The views that put the most load on the query workers, the service and the browser.
_HEAVIEST_VIEWS = ("overview", "nodes", "events", "usage")
_ROLE_BY_KEYWORD = {
    "chromium": "Chromium",
    "projector_process": "projector",
    "query_worker_pool": "workers",
}


class WindowResult(NamedTuple):
    """The measurements of one window, which is several rounds of placement and cancellation."""

    placing_seconds: float
    cpu: Counter[str]
    # The number of API requests from the page, excluding polls of the log head.
    requests: int


async def main() -> None:
    """Start every window from the same log, and compare it with the adjacent viewless windows."""
    views = list(VIEWS if LARGE else _HEAVIEST_VIEWS)
    runs, rounds = int(get_option("runs", 3)), int(get_option("rounds", 30 if LARGE else 10))
    opened: dict[str, list[WindowResult]] = {view: [] for view in views}
    ratios: dict[str, list[float]] = {view: [] for view in views}
    random = Random(get_seed())
    async with open_large_cluster() as (clew, page):
        clew.process.kill()
        saved = shutil.copytree(clew.process.data, clew.process.data.with_name("saved"))
        closed = [await _measure_window(clew, saved, page, None, rounds)]
        for _ in range(runs):
            random.shuffle(views)
            for pair in (views[start : start + 2] for start in range(0, len(views), 2)):
                for view in pair:
                    opened[view].append(await _measure_window(clew, saved, page, view, rounds))
                closed.append(await _measure_window(clew, saved, page, None, rounds))
                baseline_seconds = (closed[-2].placing_seconds + closed[-1].placing_seconds) / 2
                for view in pair:
                    ratios[view].append(baseline_seconds / opened[view][-1].placing_seconds)
    rates = [rounds * ROUND.containers / window.placing_seconds for window in closed]
    spread = f"from {min(rates):,.0f} to {max(rates):,.0f}"
    print_metric("placement with no view open", median(rates), "/s", note=spread)
    _report_cpu(closed)
    for view, windows in opened.items():
        formatted_ratios = ", ".join(f"{ratio:.2f}" for ratio in sorted(ratios[view]))
        request_count = median(window.requests for window in windows)
        note = f"of that ({formatted_ratios}); {request_count:.0f} requests per window"
        print_metric(f"with {view}", median(ratios[view]), "x", "≥ 0.9", note)
        _report_cpu(windows)


async def _measure_window(
    clew: BenchmarkService, saved: Path, page: Page, view: str | None, rounds: int
) -> WindowResult:
    await page.goto("about:blank")
    clew.process.kill()
    shutil.rmtree(clew.process.data)
    shutil.copytree(saved, clew.process.data)
    await clew.time_restart()
    # The first round after a start is slower, and the first report starts a worker.
    await run_churn_round(clew)
    await clew.send("GET", "/v1/timeline")
    if view:
        await time_view_load(page, clew, "blank")
    before = _read_cpu_milliseconds()
    if view:
        # The view is opened inside the window, so the window includes at least one full load.
        await page.evaluate(
            "to => { performance.clearResourceTimings(); location.hash = to }", view
        )
    seconds = sum([await run_churn_round(clew) for _ in range(rounds)])
    await clew.wait_for_history()
    cpu = Counter[str]()
    for (name, _), used in (_read_cpu_milliseconds() - before).items():
        cpu[name] += used
    await check_page(page)
    requested_urls = await page.evaluate(
        "performance.getEntriesByType('resource').map(entry => entry.name)"
    )
    return WindowResult(seconds, cpu, sum("/v1/" in url for url in requested_urls))


def _read_cpu_milliseconds() -> Counter[tuple[str, int]]:
    """Return the cumulative CPU time of each child process, keyed by role and pid."""
    used = Counter[tuple[str, int]]()
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            command_line = " ".join(process.cmdline())
            kinds = (kind for keyword, kind in _ROLE_BY_KEYWORD.items() if keyword in command_line)
            name = next(kinds, "service" if " serve " in command_line else "Playwright")
            used[name, process.pid] = round(1000 * sum(process.cpu_times()[:2]))
    return used


def _report_cpu(windows: list[WindowResult]) -> None:
    names = ("service", "projector", "workers", "Chromium")
    seconds = {name: median(window.cpu[name] for window in windows) / 1000 for name in names}
    note = ", ".join(f"{name} {used:.2f}" for name, used in seconds.items())
    print_metric("  CPU in a window", sum(seconds.values()), "s", note=note)
