"""Has an installed Clew migrate a new log, schedule, survive kill -9 and serve its dashboard."""

import tempfile
from contextlib import closing
from pathlib import Path
from urllib.request import urlopen

from clew.service.client import Client
from clew.service.testing.server_process import ServeProcess

with tempfile.TemporaryDirectory() as directory, closing(ServeProcess(Path(directory))) as service:
    service.start()
    with Client(service.url, service.token) as client:
        client.register_node({"id": "n1", "capacity": {"cpu": 2}})
        [id] = client.submit({"requests": [{"resources": {"cpu": 1}}]}).containers
        service.kill()
        service.start()
        assert client.container(id).node == "n1"
        assert [
            event["node"] for event in client.events(container=id, type="container.allocated")
        ] == ["n1"]
    with urlopen(service.url) as page:
        assert b"<title>" in page.read()
print("an installed Clew serves and schedules")
