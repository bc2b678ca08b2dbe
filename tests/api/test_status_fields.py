"""Response fields that report a history rebuild or a corrected outcome."""

import asyncio
from contextlib import closing

from tests.storage.backends import StorageBackend
from tests.storage.in_process import start_in_process_service
from tests.support.agent import (
    AgentProcess,
    make_shell_request,
    make_wait_script,
    run_to_completion,
    submit_requests,
    wait_for_state,
)
from tests.support.service import TIMEOUT


async def test_healthz_reports_history_rebuild_until_it_ends(tmp_path, monkeypatch):
    backend = StorageBackend(tmp_path / "data")
    async with start_in_process_service(backend.data) as service, asyncio.timeout(TIMEOUT):
        storage = service.engine.storage
        rebuild_history = storage.projector.rebuild_history
        rebuild_started, rebuild_allowed = asyncio.Event(), asyncio.Event()

        async def rebuild_when_allowed():
            rebuild_started.set()
            await rebuild_allowed.wait()
            await rebuild_history()

        async def get_health():
            status, body = await service.send_request("GET", "/healthz")
            return status, body["rebuilding_history"]

        await service.submit_application("finished")
        await service.send_request("DELETE", "/v1/applications/finished")
        while storage.projected_position < service.engine.durable_position:
            await asyncio.sleep(0.01)
        # The next commit evicts the finished application from memory.
        await service.submit_application(None)
        await storage.store.wait_for_history(service.engine.durable_position)
        assert await get_health() == (200, False)

        monkeypatch.setattr(storage.projector, "rebuild_history", rebuild_when_allowed)
        await backend.run_sql("UPDATE blocks SET ended = entries", "history")
        # The lookup of the reused id detects the corruption, and waits for the rebuild.
        resubmission = asyncio.create_task(service.submit_application("finished"))
        await rebuild_started.wait()
        assert await get_health() == (200, True)

        rebuild_allowed.set()
        assert await resubmission == 200
        assert await get_health() == (200, False)


def test_container_has_measured_runtime_and_corrected_flag(service, tmp_path):
    client, exit_file = service.create_client(), tmp_path / "exit"

    def get_fields(container_id):
        container = service.send_request("GET", f"/v1/containers/{container_id}").json
        return container["runtime"], container["corrected"]

    options = ("--resources", "cpu=2", "--heartbeat-timeout", "3s")
    with closing(AgentProcess(service, "n1", *options)) as agent:
        agent.start()
        normal_id = run_to_completion(client, make_shell_request("sleep 0.2")).id
        request = make_shell_request(make_wait_script(exit_file))
        [lost_id] = submit_requests(client, request).containers
        wait_for_state(client, lost_id, "running")
        assert get_fields(lost_id) == (None, False)

        agent.kill()
        exit_file.touch()
        wait_for_state(client, lost_id, "lost")
        assert get_fields(lost_id) == (None, False)

        agent.start()
        wait_for_state(client, lost_id, "released")

    normal_runtime, is_normal_corrected = get_fields(normal_id)
    lost_runtime, is_lost_corrected = get_fields(lost_id)
    assert (is_normal_corrected, is_lost_corrected) == (False, True)
    assert 0.1 < normal_runtime < TIMEOUT
    assert 0 < lost_runtime < TIMEOUT
