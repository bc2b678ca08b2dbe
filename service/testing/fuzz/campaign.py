"""Runs the random scenarios of consecutive seeds until one fails."""

import asyncio
import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import closing

from msgspec import Struct

from ...simulation.engine_driver import tune_process
from ..scenarios.runner import ScenarioFailure, ScenarioResult, run_simulated_scenario
from .generator import generate_scenario

# Seeds are queued in advance, so that one slow run does not leave the other workers idle.
_QUEUED_SEEDS_PER_WORKER = 32


class CampaignResult(Struct):
    run_count: int = 0
    crash_count: int = 0
    # The failure of the last run, if it failed.
    failure: ScenarioFailure | None = None


def run_campaign(
    seeds: range,
    *,
    crash_everywhere: bool = False,
    jobs: int = 1,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> CampaignResult:
    """Run `seeds` in order up to the first failure. The result does not depend on `jobs`."""
    campaign, jobs = CampaignResult(), min(jobs, len(seeds))
    if jobs == 1:
        results = (_run_seed(seed, crash_everywhere) for seed in seeds)
    else:
        results = _run_in_process_pool(seeds, crash_everywhere, jobs)
    with closing(results):
        for result in results:
            campaign.run_count += 1
            campaign.crash_count += result.crash_count
            campaign.failure = result.failure
            if result.failure:
                break
            progress(campaign.run_count, len(seeds))
    return campaign


def _run_seed(seed: int, crash_everywhere: bool) -> ScenarioResult:
    return asyncio.run(
        run_simulated_scenario(generate_scenario(seed), crash_everywhere=crash_everywhere)
    )


def _run_in_process_pool(
    seeds: range, crash_everywhere: bool, jobs: int
) -> Generator[ScenarioResult]:
    pool = ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), _initialize_worker)
    futures: deque[Future[ScenarioResult]] = deque()
    try:
        for seed in seeds:
            futures.append(pool.submit(_run_seed, seed, crash_everywhere))
            if len(futures) > jobs * _QUEUED_SEEDS_PER_WORKER:
                yield futures.popleft().result()
        yield from map(Future.result, futures)
    finally:
        pool.shutdown(cancel_futures=True)


def _initialize_worker() -> None:
    """Ignore SIGINT, which the parent handles, and exit when the parent exits."""

    def exit_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=exit_with_parent, daemon=True).start()
    tune_process()
