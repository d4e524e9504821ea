"""Generates overload on loopback, for a fixed duration."""

import http.client
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import httpx

from tests.faults.batch_tracker import TIMEOUT_SECONDS


def send_request(port, method, target, body=None, headers=None):
    """Use a new connection and http.client, because httpx's overhead would limit the rate."""
    with closing(
        http.client.HTTPConnection("127.0.0.1", port, timeout=TIMEOUT_SECONDS)
    ) as connection:
        connection.request(method, target, body, headers or {})
        response = connection.getresponse()
        return httpx.Response(
            response.status, headers=response.getheaders(), content=response.read()
        )


def post_at_rate(api, tracker, batches, rate, seconds):
    """Post `rate` batches per second, regardless of the responses, and without retries."""

    def post(batch):
        tracker.record_response(
            batch, send_request(api.port, "POST", batch.target, batch.body, batch.headers)
        )

    start_time, futures = time.monotonic(), []
    with ThreadPoolExecutor(900) as executor:
        for index in range(int(rate * seconds)):
            time.sleep(max(0, start_time + index / rate - time.monotonic()))
            futures.append(executor.submit(post, next(batches)))
    for future in futures:
        future.result()


@contextmanager
def open_stalled_upload(api, batch, sent_bytes=10):
    """Yield the connection of a POST that stalls after `sent_bytes` bytes of its body."""
    with closing(
        http.client.HTTPConnection("127.0.0.1", api.port, timeout=TIMEOUT_SECONDS)
    ) as connection:
        headers = batch.headers | {"Content-Length": len(batch.body), "Expect": "100-continue"}
        connection.request("POST", batch.target, headers=headers)
        assert connection.sock.recv(1, socket.MSG_PEEK)  # the service has asked for the body
        connection.send(batch.body[:sent_bytes])
        yield connection
