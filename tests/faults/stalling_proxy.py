"""A TCP proxy to Postgres that stalls in the middle of a large message."""

import socket
import socketserver
import threading
from contextlib import suppress

STALL_AFTER_BYTES = 100_000


class _Connection(socketserver.BaseRequestHandler):
    def handle(self):
        proxy = self.server
        with socket.create_connection(("127.0.0.1", proxy.postgres_port)) as postgres:
            self._unanswered_bytes = 0
            response_thread = threading.Thread(target=self._forward_responses, args=[postgres])
            response_thread.start()
            with suppress(OSError):
                while data := self.request.recv(8192):
                    self._unanswered_bytes += len(data)
                    if self._unanswered_bytes > STALL_AFTER_BYTES and not proxy.released.is_set():
                        proxy.stall_count += 1
                        proxy.released.wait()
                    postgres.sendall(data)
                postgres.shutdown(socket.SHUT_RDWR)
            response_thread.join()

    def _forward_responses(self, postgres):
        with suppress(OSError):
            while data := postgres.recv(65536):
                self._unanswered_bytes = 0
                self.request.sendall(data)
        with suppress(OSError):
            self.request.shutdown(socket.SHUT_RDWR)


class StallingProxy(socketserver.ThreadingTCPServer):
    def __init__(self, postgres_port):
        super().__init__(("127.0.0.1", 0), _Connection)
        self.postgres_port, self.port = postgres_port, self.server_address[1]
        self.stall_count, self.released = 0, threading.Event()
        threading.Thread(target=self.serve_forever, args=[0.02]).start()

    def __exit__(self, *_):
        self.released.set()
        self.shutdown()
        self.server_close()
