"""Writes while history is being rebuilt."""

import asyncio

from tests.storage.backends import wait_until
from tests.storage.in_process import start_in_process_service


async def test_only_writes_that_need_history_wait_for_it(backend, tmp_path, monkeypatch):
    async with start_in_process_service(backend.data or tmp_path, backend.database) as service:
        storage = service.engine.storage
        assert await service.submit_application("finished") == 200
        assert (await service.send_request("DELETE", "/v1/applications/finished"))[0] == 200
        await storage.store.wait_for_history(service.engine.durable_position)
        await wait_until(lambda: storage.projected_position == service.engine.durable_position)
        # The engine drops finished work from memory in its next iteration.
        assert await service.submit_application(None) == 200
        await storage.store.wait_for_history(service.engine.durable_position)
        await backend.run_sql("UPDATE blocks SET ended = entries", "history")
        may_rebuild, rebuild = asyncio.Event(), storage.projector.rebuild_history

        async def rebuild_when_allowed():
            await may_rebuild.wait()
            await rebuild()

        monkeypatch.setattr(storage.projector, "rebuild_history", rebuild_when_allowed)

        resubmission = asyncio.create_task(service.submit_application("finished"))
        await wait_until(lambda: not storage.is_history_available)
        assert await service.submit_application(None) == 200
        assert not resubmission.done()
        assert service.engine.unavailable_reason is None

        may_rebuild.set()

        assert await resubmission == 200
        assert "finished" not in service.engine.cluster.applications
