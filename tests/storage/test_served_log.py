"""The history projector and the maintenance commands, with a real service."""

import json
import subprocess

import psutil

from clew.service.config.queue_file import BUILT_IN_QUEUE_FILE
from tests.support.service import (
    CLEW,
    ServiceProcess,
    make_isolated_environment,
    run_clew,
    wait_until,
)

NODE = {"id": "n1", "capacity": {"cpu": 100_000}}


def make_application(id, count=1):
    return {"id": id, "requests": [{"resources": {"cpu": 1}, "count": count}]}


def run_jobs(service, prefix, applications, count):
    """Run jobs to their end, and return their containers."""
    specs = [make_application(f"{prefix}{number}", count) for number in range(applications)]
    replies = service.send_request("POST", "/v1/applications", specs).json["items"]
    ids = [id for reply in replies for id in reply["containers"]]
    wait_until(
        lambda: not service.send_request("GET", "/v1/cluster").json["containers"].get("pending")
    )
    assert service.send_request("POST", "/v1/containers/release", {"ids": ids}).status == 200
    return ids


def find_projector_process(service):
    def list_projectors():
        children = psutil.Process(service.pid).children()
        return [c for c in children if "projector" in " ".join(get_command_line(c))]

    (process,) = wait_until(list_projectors)
    return process


def get_command_line(process):
    try:
        return process.cmdline()
    except psutil.Error:
        return []


def get_event_types(service, id):
    return [
        e["type"] for e in service.send_request("GET", f"/v1/events?container={id}").json["items"]
    ]


def test_the_projector_restarts_rebuilds_its_file_and_exits_with_the_service(service):
    lifecycle = ["container.requested", "container.allocated", "container.released"]
    service.send_request("POST", "/v1/nodes", NODE)
    (first,) = run_jobs(service, "first", 1, 1)
    assert get_event_types(service, first) == lifecycle

    find_projector_process(service).kill()
    (second,) = run_jobs(service, "second", 1, 1)
    assert get_event_types(service, second) == lifecycle

    (service.data / "history.db").unlink()
    (third,) = run_jobs(service, "third", 1, 1)
    assert [get_event_types(service, id) for id in (first, third)] == [lifecycle, lifecycle]
    assert service.send_request("GET", f"/v1/containers/{third}").json["state"] == "released"
    assert service.create_client().submit(make_application("first0")).containers == [first]

    process = find_projector_process(service)
    service.kill()
    wait_until(lambda: not get_command_line(process))


def test_a_growing_log_is_archived_across_a_crash_and_backed_up_while_serving(service, tmp_path):
    service.send_request("POST", "/v1/nodes", NODE)
    finished = [id for n in range(6) for id in run_jobs(service, f"done{n}-", 20, 150)]
    running = service.create_client().submit(make_application("stays", 10)).containers
    head = json.loads(service.run_cli("verify", "--json").stdout)["head"]

    variables = make_isolated_environment(tmp_path, CLEW_URL=service.url, CLEW_TOKEN=service.token)
    with subprocess.Popen([*CLEW, "archive", "--until", "30000"], env=variables) as archiving:
        wal = service.data / "log.db-wal"
        modified_at = wal.stat().st_mtime_ns
        wait_until(lambda: wal.stat().st_mtime_ns != modified_at or archiving.poll() is not None)
        service.kill_and_restart()
    second_run = service.run_cli("archive", "--data", service.data, "--json")

    assert json.loads(second_run.stdout)["archived"] > 3 * len(finished)
    assert (service.data / "log.db").stat().st_size < 25 * 3 * len(finished)
    assert get_event_types(service, finished[7])[-1] == "container.released"
    assert [c.id for c in service.create_client().containers(state="allocated")] == running
    assert service.run_cli("verify", "--rebuild", "--head", head).returncode == 0
    assert service.run_cli("backup", tmp_path / "copy" / "data").returncode == 0
    later = service.create_client().submit(make_application("later")).containers
    assert not set(later) & {*finished, *running}

    with ServiceProcess(tmp_path / "copy") as restored:
        assert [c.id for c in restored.create_client().containers(state="allocated")] == running
        assert restored.create_client().submit(make_application("later")).containers != later

    service.stop()
    mismatch = run_clew("verify", "--data", service.data, "--head", "f" * 64, home=tmp_path)
    assert (mismatch.returncode, "rewritten or truncated" in mismatch.stdout) == (1, True)
    salvaged = run_clew("salvage", "--data", service.data, tmp_path / "saved", home=tmp_path)
    assert salvaged.stdout.startswith("No corruption was found.")


def test_audit_commands_print_the_same_on_postgresql_and_sqlite(service, postgres, tmp_path):
    service.send_request("POST", "/v1/nodes", {"id": "n1", "capacity": {"cpu": 100, "gpu": 1}})
    ended, *_ = run_jobs(service, "done", 2, 3)
    (gpu_container,) = (
        service.create_client().submit({"requests": [{"resources": {"gpu": 1}}]}).containers
    )
    wait_until(lambda: service.create_client().container(gpu_container).state == "allocated")
    service.create_client().release([gpu_container])
    service.stop()
    database, policy = postgres.create_database(), tmp_path / "queues.yaml"
    policy.write_text(BUILT_IN_QUEUE_FILE)

    def run_command(*arguments):
        result = run_clew(*arguments, home=tmp_path)
        assert (result.returncode, result.stderr) == (0, ""), arguments
        return result.stdout

    run_command("backup", "--data", service.data, database)
    run_command("archive", "--database", database, "--until", "15")
    period = ("--since", "1", "--until", "25")
    for query in (
        ("events", "--node", "n1"),
        ("explain", ended),
        ("explain", "--queue", "root.default", *period),
        ("state", "--at", "14"),
        ("usage", "--by", "application", *period),
        ("history", "apps"),
        ("history", "containers"),
        ("history", "config"),
        ("history", "gpu", "n1", "0"),
        ("what-if", "--config", policy),
        ("verify",),
    ):
        assert run_command(*query, "--database", database) == run_command(
            *query, "--data", service.data
        )
    assert "History agrees" in run_command("verify", "--rebuild", "--database", database)
    assert "No corruption" in run_command("salvage", "--database", database, tmp_path / "saved")
    run_command("backup", "--database", database, tmp_path / "back")
    assert run_command("events", "--data", tmp_path / "back") == run_command(
        "events", "--data", service.data
    )
