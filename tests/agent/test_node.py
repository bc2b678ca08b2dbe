"""Node components that need no service: the journal, output, user identity and limits."""

import os
import subprocess
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clew.service.agent import resource_discovery
from clew.service.agent.launch import Launcher, UserIdentity
from clew.service.agent.log_store import prune_output
from clew.service.agent.supervisor import cgroups, output, processes
from clew.service.agent.supervisor.job import SupervisedJob, build_end
from clew.service.agent.supervisor.journal import Journal, JournalEntry
from clew.service.agent.supervisor.messages import Refuse, Spawn
from clew.service.agent.supervisor_client import SupervisorClient
from clew.service.wire.agent_protocol import ContainerExit, StartCommand
from tests.support.agent import make_work, stop_supervisor


def test_journal_id_changes_after_corruption_or_reboot(tmp_path):
    path = tmp_path / "journal"
    journal = Journal(path, "boot 1")
    journal.add_entry(JournalEntry(make_work("running")))
    for id in ("ended", "acknowledged"):
        journal.add_entry(JournalEntry(make_work(id), end=ContainerExit(id, 3)))
    journal.remove_ended(["acknowledged", "running"])

    reopened = Journal(path, "boot 1")
    assert (reopened.id, reopened.entries) == (journal.id, journal.entries)
    assert list(reopened.entries) == ["running", "ended"]

    path.write_bytes(path.read_bytes() + bytes(100))
    corrupted = Journal(path, "boot 1")
    rebooted = Journal(path, "boot 2")
    assert len({journal.id, corrupted.id, rebooted.id}) == 3
    assert [(e.end.lost, e.end.exit_code) for e in rebooted.entries.values()] == [
        (True, None),
        (False, 3),
    ]


def test_journal_compaction_bounds_the_file_size(tmp_path):
    journal = Journal(tmp_path / "journal", "boot")
    for number in range(3000):
        journal.add_entry(
            JournalEntry(make_work(id := f"c{number}"), end=ContainerExit(id, 1, "x" * 1000))
        )
        journal.remove_ended([id])
    assert (tmp_path / "journal").stat().st_size < 1.1 * 2**20


async def test_supervisor_ignores_duplicate_spawns_and_reports_node_failures(tmp_path):
    directory = tmp_path / ("a-long-name" * 12)
    directory.mkdir()

    def build_spawn(id, **fields):
        command = ("sh", "-c", "echo >> ran")
        return Spawn(make_work(id), command, str(tmp_path), {"PATH": os.defpath}, 2**20, **fields)

    client = SupervisorClient(directory)
    await client.open()
    try:
        for commands in (
            [build_spawn("a")] * 2,
            [build_spawn("a"), build_spawn("b", cgroups=f"{tmp_path}/none")],
        ):
            client.send(commands)
            while not (ends := (await client.receive_update()).ends):
                pass
        assert [(end.id, end.lost, end.blame) for end in ends] == [("b", True, "node")]
        assert (tmp_path / "ran").read_text() == "\n"
    finally:
        client.close()
        stop_supervisor(directory)


def test_reused_pid_is_not_attributed_to_a_container():
    with subprocess.Popen(["sleep", "60"]) as process:
        try:
            start_ticks = processes.read_process(process.pid).start_ticks
            reused = JournalEntry(make_work("reused"), "token-1", process.pid, start_ticks - 1)
            matching = JournalEntry(make_work("matching"), "token-2", process.pid, start_ticks)
            members = processes.ProcessSnapshot([], [reused, matching]).members
            assert (members["reused"], [p.pid for p in members["matching"]]) == (
                set(),
                [process.pid],
            )
        finally:
            process.kill()


@settings(max_examples=40)
@given(
    sizes=st.lists(st.integers(1, 30_000), max_size=60),
    read_interval=st.integers(1, 60),
    max_bytes=st.integers(1, 300_000),
)
def test_output_is_read_in_order_with_every_gap_reported(
    tmp_path_factory, sizes, read_interval, max_bytes
):
    directory = tmp_path_factory.mktemp("output") / "c"
    writer, offset, expected = output.OutputWriter(str(directory), 2**18), 0, 0

    def read_to_end():
        nonlocal offset, expected
        while True:
            excerpt = output.read_excerpt(directory, offset, max_bytes)
            assert excerpt.pieces or excerpt.complete
            for index, chunk in enumerate(excerpt.pieces):
                number = chunk.data[0]
                assert (number > expected) == bool(excerpt.dropped and not index)
                assert (chunk.data, number >= expected) == (bytes([number]) * sizes[number], True)
                expected = number + 1
            offset = excerpt.next
            if excerpt.complete:
                return

    for number, size in enumerate(sizes):
        writer.write(1, bytes([number]) * size)
        if number % read_interval == 0:
            read_to_end()
    writer.close()
    read_to_end()
    assert expected == len(sizes)
    assert sum(file.stat().st_size for file in directory.glob("*")) <= 2**18


def test_prune_removes_the_oldest_unused_output_first(tmp_path):
    for days, id in enumerate(["new", "older", "oldest", "running"]):
        (tmp_path / id).mkdir()
        (tmp_path / id / "0").write_bytes(os.urandom(100_000))
        for path in (tmp_path / id / "0", tmp_path / id):
            os.utime(path, (time.time() - days * 86400,) * 2)
    prune_output(tmp_path, 250_000, {"running"}.__contains__)
    assert sorted(os.listdir(tmp_path)) == ["new", "older", "running"]


@pytest.mark.parametrize(
    ("user", "by_admin", "shared", "expected_type"),
    [
        ("me", False, False, Spawn),
        ("alice", True, False, Spawn),
        ("alice", False, False, Refuse),
        ("alice", False, True, Spawn),
    ],
)
async def test_non_root_agent_runs_other_users_only_if_shared_or_submitted_by_an_admin(
    user, by_admin, shared, expected_type
):
    launcher = Launcher(
        "n1", 2**20, None, shared, is_root=False, agent_identity=UserIdentity("me", "/")
    )
    assert (
        type(
            await launcher.build_spawn(
                StartCommand(make_work(user=user), ("true",), by_admin=by_admin), []
            )
        )
        is expected_type
    )
    assert launcher.only_user == (None if shared else "me")


def write_files(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(f"{text}\n")


@pytest.mark.parametrize(
    "files",
    [
        {
            "membership": "0::/slice/unit",
            "slice/memory.max": 2**27,
            "slice/cpu.max": "max 100000",
            "slice/unit/memory.max": "max",
            "slice/unit/cpu.max": "50000 100000",
        },
        {
            "membership": "4:memory:/box\n1:cpu,cpuacct:/box",
            "memory/box/memory.limit_in_bytes": 2**27,
            "cpu/cpu.cfs_quota_us": -1,
            "cpu/cpu.cfs_period_us": 100000,
            "cpu/box/cpu.cfs_quota_us": 50000,
            "cpu/box/cpu.cfs_period_us": 100000,
        },
    ],
    ids=["version 2", "version 1"],
)
def test_capacity_stays_within_the_agents_own_cgroup(tmp_path, files):
    write_files(tmp_path, files)
    agent_cgroups = resource_discovery.find_agent_cgroups(tmp_path / "membership", tmp_path)
    assert resource_discovery.detect_capacity(agent_cgroups, 0) == {"cpu": 0.5, "memory": 2**27}


@pytest.mark.parametrize(
    ("owner", "controllers", "member_pid", "is_delegated"),
    [
        pytest.param("agent", "cpu io memory", os.getpid(), True, id="delegated"),
        pytest.param(
            "root", "cpu io memory", os.getpid(), False, id="writable by root but not delegated"
        ),
        pytest.param("agent", "memory", os.getpid(), False, id="without a controller"),
        pytest.param("agent", "cpu memory", os.getppid(), False, id="shared with another process"),
    ],
)
def test_cgroups_are_created_only_in_a_delegated_subtree(
    tmp_path, monkeypatch, owner, controllers, member_pid, is_delegated
):
    write_files(tmp_path, {"cgroup.controllers": controllers, "cgroup.procs": member_pid})
    if os.geteuid() == 0:
        os.chown(tmp_path, 12345, -1)
    monkeypatch.setattr(os, "geteuid", lambda: tmp_path.stat().st_uid if owner == "agent" else 0)

    parent = cgroups.prepare_parent_cgroup(tmp_path)

    assert (parent, len(os.listdir(tmp_path)) > 2) == (
        tmp_path / "containers" if is_delegated else None,
        is_delegated,
    )
    if parent:
        cgroups.create_cgroup(parent / "c", {"cpu": 1.5, "memory": 1024})
        assert (parent / "c/cpu.max").read_text() == "150000 100000"
        assert (parent / "c/memory.max").read_text() == "1024"
        (parent / "c/memory.events").write_text("oom 1\noom_kill 2\n")
        assert cgroups.remove_cgroup(parent / "c") == "container"


def test_oom_kill_within_the_limit_is_attributed_to_the_node(tmp_path):
    (tmp_path / "memory.events").write_text("max 0\noom 0\noom_kill 1\n")
    entry = JournalEntry(make_work(resources={"memory": 2**30}))

    end = build_end(SupervisedJob(entry, exit_status=-9, oom_kill=cgroups.remove_cgroup(tmp_path)))

    assert end.exit_code == 137
    assert end.message.startswith("its node ran out of memory")


def test_reboot_loses_a_container_with_its_last_recorded_runtime(tmp_path):
    journal = Journal(tmp_path / "journal", "boot 1")
    journal.add_entry(JournalEntry(make_work(), start_time=100))
    journal.record_alive_time(130)

    (entry,) = Journal(tmp_path / "journal", "boot 2").entries.values()

    assert (entry.end.lost, entry.end.runtime, entry.end_time) == (True, 30, None)


@pytest.mark.parametrize(
    ("cpu", "environment", "expected"),
    [
        (2.5, {}, ("2", "2")),
        (0.1, {}, ("1", "1")),
        (0, {}, (None, None)),
        (2, {"OMP_NUM_THREADS": "7"}, ("7", None)),
        (2, {"MKL_NUM_THREADS": "7"}, ("2", "7")),
        # Submitted from within a one-core job.
        (4, {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "CLEW_THREADS": "1"}, ("4", "4")),
        (4, {"OMP_NUM_THREADS": "3", "MKL_NUM_THREADS": "1", "CLEW_THREADS": "1"}, ("3", "3")),
    ],
)
async def test_thread_counts_default_to_the_requested_cores(cpu, environment, expected):
    launcher = Launcher("n1", 2**20, None, True, is_root=False)
    start = StartCommand(make_work(resources={"cpu": cpu}), ("true",), environment=environment)
    actual = (await launcher.build_spawn(start, [])).environment
    assert (actual.get("OMP_NUM_THREADS"), actual.get("MKL_NUM_THREADS")) == expected
