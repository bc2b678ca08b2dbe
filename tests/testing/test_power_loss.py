"""Simulates power loss, which keeps only synced data. A kill also keeps the page cache."""

import os
import re
import shutil
from types import SimpleNamespace

import pytest

from clew.service.client import Client
from clew.service.storage.location import LOG_FILE
from clew.service.storage.sql_storage import open_storage
from clew.service.testing.server_process import ServeProcess
from tests.support.service import wait_until

WRITE_COUNT = 12
WAL = f"{LOG_FILE}-wal"
STRACE_FILTER = "trace=pwrite64,fsync,fdatasync,write,writev,sendto,sendmsg"


def iter_system_calls(trace):
    """Yield syncs and file writes in order of return, and other calls in order of entry."""
    unfinished = {}
    for line in trace.splitlines():
        thread, _, call = map(str.strip, line.partition(" "))
        if call.endswith("<unfinished ...>") and re.match("pwrite64|f(data)?sync", call):
            unfinished[thread] = call.removesuffix(" <unfinished ...>")
        elif call.startswith("<..."):
            yield unfinished.pop(thread, "") + call.partition("resumed>")[2]
        else:
            yield call


def list_wal_offsets_at_replies(trace):
    """Return the written and the synced offset of the write-ahead log at each reply."""
    written = synced = 0
    wal_offsets = []
    for call in iter_system_calls(trace):
        if write := re.match(rf"pwrite64\(\d+<.*/{WAL}>.*, (\d+)\) += (\d+)", call):
            written = int(write[1]) + int(write[2])
        elif re.match(rf"f(data)?sync\(\d+<.*/{WAL}>\) += 0", call):
            synced = written
        elif '"HTTP/1.1 200' in call:
            wal_offsets.append(SimpleNamespace(written=written, synced=synced))
        elif wal_offsets:
            assert f"/{LOG_FILE}>" not in call, (
                "a checkpoint would invalidate the truncation offsets"
            )
    return wal_offsets


@pytest.fixture(scope="module")
def traced_run(tmp_path_factory):
    """Send writes to a real service under strace, and return its files and the WAL offsets."""
    if not shutil.which("strace"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("strace is not installed")
    directory = tmp_path_factory.mktemp("power")
    trace, process = directory / "trace", ServeProcess(directory)
    try:
        process.start(
            wrapper_command=["strace", "-D", "-f", "-y", "-e", STRACE_FILTER, "-o", str(trace)]
        )
        with Client(process.url, process.token) as client:
            client.register_node({"id": "n1", "capacity": {"cpu": WRITE_COUNT}})
            positions = [client.position]
            for number in range(1, WRITE_COUNT):
                client.submit({"id": f"a{number}", "requests": [{"resources": {"cpu": 1}}]})
                positions.append(client.position)
        wait_until(lambda: trace.read_text().count('"HTTP/1.1 200') == WRITE_COUNT)
        text = trace.read_text()
    finally:
        process.close()
    return SimpleNamespace(
        data=process.data, positions=positions, moments=list_wal_offsets_at_replies(text)
    )


def test_no_reply_precedes_its_sync(traced_run):
    synced = [offsets.synced for offsets in traced_run.moments]

    assert [offsets.written for offsets in traced_run.moments] == synced
    assert len(set(synced)) == WRITE_COUNT, "each write must have a separate sync"


@pytest.mark.parametrize("extra_bytes", [0, 1, 24, 4120, 6000], ids="{} bytes past the sync".format)
async def test_wal_truncated_at_or_after_the_last_sync_keeps_acknowledged_writes(
    traced_run, extra_bytes, tmp_path
):
    wal = (traced_run.data / WAL).read_bytes()
    for number in (0, 1, WRITE_COUNT // 2, WRITE_COUNT - 1):
        copy = tmp_path / str(number)
        copy.mkdir()
        shutil.copy(traced_run.data / LOG_FILE, copy)
        (copy / WAL).write_bytes(wal[: traced_run.moments[number].synced + extra_bytes])

        storage = await open_storage(copy)
        try:
            cluster, head = await storage.recover_state()
        finally:
            await storage.close()

        assert head.position >= traced_run.positions[number]
        recovered_applications = {
            c.request.application.id for c in cluster.nodes["n1"].containers.values()
        }
        assert recovered_applications >= {f"a{earlier}" for earlier in range(1, number + 1)}
