"""A 30-second demonstration of Clew on a temporary cluster."""

import argparse
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Generator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from rich.console import Console

from clew.service.cli.commands.dashboard import open_via_redirect_file
from clew.service.client import Client
from clew.service.testing.server_process import ServeProcess

DEMO_DIRECTORY = Path(__file__).resolve().parent
CLEW = (sys.executable, "-m", "clew.service.cli")
NODES = ("node-a", "node-b")
TIMEOUT = 120
# Seconds that the long jobs run for, unless the demo ends first.
LONG_JOB_SECONDS = 3600

console = Console(highlight=False, markup=False, soft_wrap=True)


class Demo:
    def __init__(self, directory: Path, service: ServeProcess, client: Client) -> None:
        self.directory, self.service, self.client = directory, service, client
        self.environment = {k: v for k, v in os.environ.items() if not k.startswith("CLEW_")}
        self.environment |= {"CLEW_URL": service.url, "CLEW_TOKEN": service.token}

    def run_cli(self, *arguments: str) -> None:
        console.print(f"\n$ clew {shlex.join(arguments)}", style="cyan")
        subprocess.run([*CLEW, *arguments], env=self.environment, check=True)

    def build_request(
        self, label: str, seconds: int, cpu: int = 1, **options: Any
    ) -> dict[str, Any]:
        """Return a request that runs for `seconds`, or until the file `label` is removed."""
        sentinel_path = self.directory / label
        sentinel_path.touch()
        command = [
            sys.executable,
            str(DEMO_DIRECTORY / "job.py"),
            label,
            str(seconds),
            str(sentinel_path),
        ]
        return {"resources": {"cpu": cpu, "memory": f"{cpu}Gi"}, "command": command, **options}

    def submit_application(self, id: str, queue: str, *requests: dict[str, Any]) -> None:
        self.client.submit({"id": id, "queue": queue, "requests": requests})

    def wait_for_containers(self, count: int, state: str, application: str) -> None:
        def has_expected_count() -> bool:
            return len([*self.client.containers(application=application, state=state)]) == count

        wait_until(has_expected_count, f"{application} has {count} {state}")

    def get_allocations(self) -> dict[str, str | None]:
        return {
            container.id: container.node for container in self.client.containers(state="running")
        }

    def read_last_line(self, container: str) -> str:
        chunks = (chunk for excerpt in self.client.output(container) for chunk in excerpt.pieces)
        return b"".join(chunk.data for chunk in chunks).decode().strip().rpartition("\n")[2]

    @contextmanager
    def run_agent(self, node: str) -> Generator[None]:
        command = [*CLEW, "agent", "--id", node, "--data", str(self.directory / node)]
        command += ["--resources", "cpu=4,memory=8Gi,gpu=0"]
        with (
            (self.directory / f"{node}.log").open("wb") as log,
            subprocess.Popen(command, env=self.environment, stdout=log, stderr=log) as process,
        ):
            try:
                yield
            finally:
                process.kill()


def wait_until(condition: Callable[[], object], description: str) -> None:
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        if time.monotonic() > deadline:
            sys.exit(f"The demo timed out waiting until {description}.")
        time.sleep(0.1)


def print_section(title: str, text: str) -> None:
    console.print()
    console.rule(title, align="left", style="blue")
    console.print(text, soft_wrap=False)


def show_queue_sharing(demo: Demo) -> None:
    print_section(
        "1. Real jobs in two queues",
        "Two nodes have four cores each. Product is guaranteed six and research two, but product "
        "needs only two for now, so research borrows the rest for a master and five workers.",
    )
    demo.submit_application(
        "backup", "product", demo.build_request("table", LONG_JOB_SECONDS, cpu=2)
    )
    demo.wait_for_containers(1, "running", "backup")
    workers = [
        demo.build_request("batch", LONG_JOB_SECONDS, id=f"worker-{number}")
        for number in range(1, 6)
    ]
    demo.submit_application("training", "research", *workers)
    demo.wait_for_containers(5, "running", "training")
    demo.client.request(
        "training", demo.build_request("epoch", LONG_JOB_SECONDS, id="master", master=True)
    )
    demo.wait_for_containers(6, "running", "training")
    demo.run_cli("queues")


def show_reservation(demo: Demo) -> None:
    print_section(
        "2. A reservation",
        "An evaluation needs two cores on one node. It reserves them, so that no small job can "
        "delay it, and starts when the backup ends.",
    )
    demo.submit_application(
        "evaluation", "research", demo.build_request("model", 1, cpu=2, id="evaluator")
    )
    demo.wait_for_containers(1, "reserved", "evaluation")
    time.sleep(2)
    (demo.directory / "table").unlink()
    demo.client.wait("evaluation", TIMEOUT)
    demo.run_cli("explain", "evaluator")


def show_preemption(demo: Demo) -> None:
    print_section(
        "3. A preemption that spares the master",
        "Product now requests its six cores. The newest containers are preempted first, and the "
        "master is the newest of all. But its job would end with it, so four workers are "
        "preempted instead.",
    )
    demo.submit_application(
        "website", "product", demo.build_request("request", LONG_JOB_SECONDS, count=6)
    )
    demo.wait_for_containers(6, "running", "website")
    demo.run_cli("containers", "--application", "training")


def show_crash_recovery(demo: Demo) -> None:
    print_section("4. kill -9", "The scheduler dies with no warning. Its jobs keep running.")
    before, line_before = demo.get_allocations(), demo.read_last_line("master")
    console.print(f"\n$ kill -9 {demo.service.pid}", style="cyan")
    demo.service.kill()
    # Long enough for the dashboard to show the outage.
    time.sleep(2)
    console.print("$ clew serve", style="cyan")
    demo.service.start()
    if (after := demo.get_allocations()) != before:
        sys.exit(f"The allocations were {before}, and are now {after}.")
    console.print(f"All {len(after)} allocations are restored from the log.", style="green")
    console.print(
        f"The master before: {line_before}\nThe master now:    {demo.read_last_line('master')}"
    )


def show_explanation(demo: Demo) -> None:
    print_section(
        "5. The explanation", "All of it is in the log, with who or what decided, and why."
    )
    victim = next(iter(demo.client.finished_containers(state="preempted")))
    demo.run_cli("explain", victim.id)


def wait_for_user(demo: Demo) -> None:
    print_section(
        "Explore the cluster", "In the dashboard, drag the slider back to any of these moments."
    )
    console.print(f"\n  {demo.service.url}/#token={demo.service.token}\n")
    console.print("Or in another terminal:\n")
    console.print(f"  export CLEW_URL={demo.service.url} CLEW_TOKEN={demo.service.token}")
    console.print(f"  {Path(sys.executable).with_name('clew')} cancel website\n")
    with suppress(EOFError):
        input("Press Enter to stop the demo and remove its cluster. ")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-browser", action="store_true", help="only print the link")
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    with ExitStack() as stack:
        temporary = tempfile.TemporaryDirectory(prefix="clew-demo-", ignore_cleanup_errors=True)
        directory = Path(stack.enter_context(temporary))
        service = ServeProcess(directory)
        stack.callback(service.close)
        service.start((DEMO_DIRECTORY / "queues.yaml").read_text())
        client = stack.enter_context(Client(service.url, service.token))
        demo = Demo(directory, service, client)
        for node in NODES:
            stack.enter_context(demo.run_agent(node))
        console.print(f"Watch it in the dashboard: {client.dashboard_link()}", style="bold")
        if sys.stdin.isatty() and not options.no_browser:
            open_via_redirect_file(client.dashboard_link())
        wait_until(lambda: len([*client.nodes()]) == len(NODES), "both agents have joined")
        for step in (
            show_queue_sharing,
            show_reservation,
            show_preemption,
            show_crash_recovery,
            show_explanation,
            wait_for_user,
        ):
            step(demo)
        for application in [*client.applications()]:
            client.cancel(application.id)
        wait_until(lambda: not client.cluster().applications, "the jobs have ended")


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        main()
