"""A loopback proxy that limits the speed of each connection to an object store."""

import re
import socket
import socketserver
import threading
import time
from contextlib import contextmanager, suppress

CHUNK_BYTES = 2**16


class SlowLink(socketserver.ThreadingTCPServer):
    """`uri` reaches the store through this proxy. `bytes_per_second` may change at any time."""

    daemon_threads = True
    request_queue_size = 64

    def __init__(self, store_uri, bytes_per_second):
        super().__init__(("127.0.0.1", 0), socketserver.BaseRequestHandler)
        self._store_port = int(re.search(r"127\.0\.0\.1:(\d+)", store_uri)[1])
        self.uri = store_uri.replace(f":{self._store_port}", f":{self.server_address[1]}")
        self.bytes_per_second = bytes_per_second
        self.bytes_carried = 0

    def finish_request(self, request, client_address):
        with socket.create_connection(("127.0.0.1", self._store_port)) as store:
            threading.Thread(target=self._forward, args=(store, request), daemon=True).start()
            self._forward(request, store)

    def _forward(self, source, target):
        with suppress(OSError):
            while chunk := source.recv(CHUNK_BYTES):
                target.sendall(chunk)
                self.bytes_carried += len(chunk)
                time.sleep(len(chunk) / self.bytes_per_second)
            target.shutdown(socket.SHUT_WR)


@contextmanager
def slow_link(store_uri, bytes_per_second):
    with SlowLink(store_uri, bytes_per_second) as link:
        threading.Thread(target=link.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield link
        finally:
            link.shutdown()
