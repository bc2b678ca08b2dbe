"""Load time of each view in Chromium, with 5,000 nodes, 100,000 containers and 1M events."""

import shutil
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from itertools import count
from random import Random
from statistics import median

from playwright.async_api import Page, async_playwright

from .harness import TIMEOUT, BenchmarkService, print_metric, start_service
from .options import get_seed
from .placement import time_placement
from .workloads import BenchmarkWorkload, register_node_specs

VIEWS = (
    *("overview", "queues", "nodes", "nodes/n7", "applications", "applications/app-7"),
    *("events", "events?type=container.allocated&queue=q3", "usage"),
)

_LIVE = BenchmarkWorkload("live", 5000, 100_000, 1000, 20, 1)
_EVENT_COUNT = 1_000_000
# Placed and then cancelled, to generate history and to time placement.
ROUND = BenchmarkWorkload("round", 0, 50_000, 50, _LIVE.queues, 1)
_RUNS = 3

_round_numbers = count()


async def main() -> None:
    random = Random(get_seed())
    async with open_large_cluster() as (clew, page):
        head = (await clew.send("GET", "/healthz"))["position"]
        for view in VIEWS:
            seconds = median([await time_view_load(page, clew, view) for _ in range(_RUNS)])
            print_metric(view, seconds, "s", "≤ 1")
        at = head
        for view in VIEWS:
            runs: list[float] = []
            for _ in range(_RUNS):
                # Each position is far from the previous one, so that the state cache misses.
                at = head - (head - at + random.randrange(60_000, 120_000)) % (head // 2)
                runs.append(
                    await time_view_load(page, clew, f"{view}{'&' if '?' in view else '?'}at={at}")
                )
            print_metric(f"{view}, in the past", median(runs), "s", "≤ 1")


@asynccontextmanager
async def open_large_cluster() -> AsyncIterator[tuple[BenchmarkService, Page]]:
    """Yield a service with the large cluster, and a browser page that is signed in to it."""
    chromium = shutil.which("chromium") or sys.exit("this benchmark needs chromium on PATH")
    async with start_service(_LIVE.build_queue_tree()) as clew, async_playwright() as playwright:
        await _populate_cluster(clew)
        browser = await playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu"])
        page = await browser.new_page()
        page.set_default_timeout(TIMEOUT * 1000)
        await page.goto(f"{clew.process.url}/#token={clew.process.token}")
        await page.wait_for_selector("main[aria-busy=false]")
        yield clew, page


async def _populate_cluster(clew: BenchmarkService) -> None:
    nodes = [
        {"capacity": {"cpu": 32, "memory": 320}, "labels": {"rack": f"r{number // 250}"}}
        for number in range(_LIVE.nodes)
    ]
    await register_node_specs(clew, nodes)
    await time_placement(clew, _LIVE.build_specs(), _LIVE.containers)
    while (await clew.send("GET", "/healthz"))["position"] < _EVENT_COUNT:
        await run_churn_round(clew)
    await clew.wait_for_history()


async def run_churn_round(clew: BenchmarkService) -> float:
    """Place a round of containers and cancel them. Return the placement time in seconds."""
    specs, number = ROUND.build_specs(), next(_round_numbers)
    for spec in specs:
        spec["id"] += f"-{number}"
    seconds = await time_placement(clew, specs, _LIVE.containers + ROUND.containers)
    for spec in specs:
        await clew.send("DELETE", f"/v1/applications/{spec['id']}")
    return seconds


async def time_view_load(page: Page, clew: BenchmarkService, view: str) -> float:
    """Return the seconds from opening `view` in a blank tab until all of it has loaded."""
    await page.goto("about:blank")
    await page.goto(f"{clew.process.url}/#/{view}", wait_until="commit")
    await page.wait_for_selector("main[aria-busy=false]")
    await check_page(page)
    return await page.evaluate("performance.getEntriesByName('shown')[0].startTime") / 1000


async def check_page(page: Page) -> None:
    if problems := await page.locator(".problem, #banner:visible").all_inner_texts():
        raise RuntimeError(f"{page.url}: {problems}")
