"""Schedule quality on public traces. CLEW_SAMPLES is the directory that contains `traces/`."""

import json
import os
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

from .harness import print_metric
from .options import get_clew_command


def _simulate_trace(
    trace: Path, partition: dict[str, Any], policy: str, *options: str | Path
) -> Any:
    queue = {"name": "default", "submitacl": "*", "properties": {"application.sort.policy": policy}}
    with tempfile.TemporaryDirectory(prefix="clew-bench-") as directory:
        config = Path(directory, "queues.yaml")
        config.write_text(json.dumps({"partitions": [{"queues": [queue], **partition}]}))
        arguments = [
            "simulate",
            trace,
            "--json",
            "--config",
            config,
            "--data",
            Path(directory, "data"),
        ]
        command = [*get_clew_command(), *arguments, *options]
        return json.loads(subprocess.run(command, check=True, capture_output=True).stdout)


async def main() -> None:
    if not os.environ.get("CLEW_SAMPLES"):
        print("skipped: CLEW_SAMPLES is not set")
        return
    traces = Path(os.environ["CLEW_SAMPLES"], "traces")
    targets = (("fifo", 98, 80), ("short-first", 46, 90), ("fair-share", 55, 100))
    for policy, slowdown, hours in targets:
        started = time.perf_counter()
        result = _simulate_trace(traces / "KTH-SP2-1996-2.1-cln.swf", {}, policy)
        print_metric(f"KTH, {policy}: time to simulate", time.perf_counter() - started, "s", "≤ 15")
        note = f"mean wait {result['mean_wait']:,.0f} s"
        print_metric("  bounded slowdown", result["bounded_slowdown"], "", f"≤ {slowdown}", note)
        print_metric("  longest wait", result["max_wait"] / 3600, "h", f"≤ {hours}")
    packing = {"nodesortpolicy": {"type": "binpacking"}}
    nodes = ("--nodes", traces / "openb_node_list_all_node.csv", "--no-departures")
    result = _simulate_trace(traces / "openb_pod_list_default.csv", packing, "fifo", *nodes)
    print_metric(
        "Alibaba, binpacking: GPUs allocated", result["utilisation"]["gpu"] * 100, "%", "≥ 95"
    )
