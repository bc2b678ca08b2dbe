"""A whole service in the test's own process, so that a test can shorten its timeouts."""

import asyncio
from contextlib import asynccontextmanager, suppress

import aiohttp

from clew.events.log import FencedError
from clew.service.api.listener import open_listener
from clew.service.server import ServerSettings, run_server
from tests.support.service import ADMIN_TOKEN, TIMEOUT


class InProcessService:
    """Opens its log again after losing it, as `clew serve` does."""

    def __init__(self, settings, session):
        self.running = None
        self.is_standby = False
        self._settings = settings
        self._session = session

    @property
    def engine(self):
        return self.running.service.engine

    async def serve_forever(self):
        while True:
            with suppress(FencedError):
                async with run_server(self._settings, self._enter_standby) as running:
                    self.running, self.is_standby = running, False
                    await asyncio.shield(running.engine_task)
            self.running = None

    def _enter_standby(self):
        self.is_standby = True

    async def send_request(self, method, path, body=None, idempotency_key=None):
        """Return the status and the JSON body of one request, which is never retried."""
        headers = {"Authorization": f"Bearer {ADMIN_TOKEN}"}
        if idempotency_key:
            headers["Idempotency-Key"] = idempotency_key
        url = self._settings.listener.url + path
        async with self._session.request(method, url, json=body, headers=headers) as response:
            return response.status, await response.json(content_type=None)

    async def submit_application(self, application_id, idempotency_key=None):
        """Return the status of the submission."""
        body = {"requests": [{"resources": {"cpu": 1}}]}
        if application_id:
            body["id"] = application_id
        return (await self.send_request("POST", "/v1/applications", body, idempotency_key))[0]

    async def wait_until_healthy(self):
        async with asyncio.timeout(TIMEOUT):
            while True:
                with suppress(aiohttp.ClientError):
                    if (await self.send_request("GET", "/healthz"))[0] == 200:
                        return
                await asyncio.sleep(0.05)


@asynccontextmanager
async def start_in_process_service(data_directory, database=None, *, wait=True):
    listener = open_listener("127.0.0.1:0", None, None, False)
    settings = ServerSettings(data_directory, listener, database, admin_token=ADMIN_TOKEN)
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(force_close=True)) as session:
        service = InProcessService(settings, session)
        task = asyncio.create_task(service.serve_forever())
        try:
            if wait:
                await service.wait_until_healthy()
            yield service
        finally:
            task.cancel()
            with suppress(asyncio.CancelledError):
                await task
            listener.socket.close()
