"""A loopback TCP proxy that can drop the reply to a committed write."""

import select
import socket
import socketserver
import threading
from contextlib import suppress

_WRITE_REQUEST_PREFIXES = (b"POST /", b"PUT /", b"DELETE /")


class FaultProxy(socketserver.ThreadingTCPServer):
    """Forwards connections to `port` on loopback, from a background thread."""

    daemon_threads = True
    request_queue_size = socket.SOMAXCONN

    def __init__(self, port: int) -> None:
        super().__init__(("127.0.0.1", 0), _ProxyHandler)
        self.target = ("127.0.0.1", port)
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.dropped_reply_count = 0
        # One permit for each reply that is still to be dropped.
        self.drop_permits = threading.Semaphore(0)
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def close(self) -> None:
        self.shutdown()
        self.server_close()


class _ProxyHandler(socketserver.BaseRequestHandler):
    def handle(self) -> None:
        proxy = self.server
        assert isinstance(proxy, FaultProxy)
        with suppress(OSError), socket.create_connection(proxy.target) as service:
            self._forward_traffic(proxy, self.request, service)

    def _forward_traffic(
        self, proxy: FaultProxy, client: socket.socket, service: socket.socket
    ) -> None:
        for endpoint in (client, service):
            endpoint.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        is_write = False
        while True:
            source = select.select([client, service], [], [])[0][0]
            if not (data := source.recv(2**16)):
                return
            if source is client:
                request_line = data.partition(b"\r\n")[0]
                # Heartbeats and dry runs commit nothing.
                is_write |= request_line.startswith(_WRITE_REQUEST_PREFIXES) and not (
                    b"/heartbeat " in request_line or b"dry_run=true" in request_line
                )
                service.sendall(data)
                continue
            if is_write and data.startswith(b"HTTP/1.1 200") and proxy.drop_permits.acquire(False):
                proxy.dropped_reply_count += 1
                return
            is_write &= data.startswith(b"HTTP/1.1 100")
            client.sendall(data)
