"""A folder as a read-only GCS bucket, served with so little CPU time that the cores are left to the client."""

import json
import multiprocessing
import os
import select
import socket
import time
from collections import deque
from contextlib import suppress
from functools import cache
from pathlib import Path
from urllib.parse import parse_qsl, unquote


class BucketServer:
    """Runs in a process of its own. Each folder in ``root`` is a bucket."""

    def __init__(self, root):
        spawn = multiprocessing.get_context("spawn")
        self._pipe, theirs = spawn.Pipe()
        self._process = spawn.Process(target=_serve, args=(str(root), theirs), daemon=True)
        self._process.start()
        self.url = self._pipe.recv()

    def restart_count(self, latency=0.0):
        """Gives the sizes of the ranges that were sent since the last call. From now on, replies wait ``latency``."""
        self._pipe.send(latency)
        return self._pipe.recv()

    def close(self):
        self._process.kill()


def _serve(root, pipe):
    """One thread serves every connection, since switching between threads would cost more than the sending."""
    os.chdir(root)
    listener, events = socket.create_server(("127.0.0.1", 0), backlog=1024), select.epoll()
    events.register(listener, select.EPOLLIN), events.register(pipe, select.EPOLLIN)
    pipe.send(f"http://127.0.0.1:{listener.getsockname()[1]}")
    connections, replies, delayed, latency, sent = {}, {}, deque(), 0.0, []
    while True:
        ready = [number for number, _ in events.poll(max(0, delayed[0][0] - time.monotonic()) if delayed else -1)]
        for number in ready:
            if number == pipe.fileno():
                latency = pipe.recv()
                pipe.send(sent)
                sent = []
            elif number == listener.fileno():
                connection = listener.accept()[0]
                connection.setblocking(False), connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                connections[connection.fileno()] = connection
                events.register(connection, select.EPOLLIN | select.EPOLLOUT | select.EPOLLET)
            elif number in replies:  # there is room to send more
                delayed.appendleft((0, connections[number], replies.pop(number)))
            else:
                with suppress(BlockingIOError, ConnectionError):
                    if request := connections[number].recv(8192):  # on loopback, it comes in one piece
                        reply = _reply(connections[number], request.decode(), sent)
                        delayed.append((time.monotonic() + latency, connections[number], reply))
                    else:
                        connections.pop(number).close()
        while delayed and delayed[0][0] <= time.monotonic():
            _, connection, reply = delayed.popleft()
            with suppress(StopIteration, OSError):
                next(reply)
                replies[connection.fileno()] = reply


def _reply(connection, request, sent):
    """Sends it, and yields whenever the connection takes no more for now."""
    path, _, query = request.split(" ", 2)[1].partition("?")
    is_json = "/storage/v1/b/" in path
    path = unquote(path.partition("/storage/v1/b/")[2].replace("/o", "", 1) if is_json else path[1:])
    if (is_json and "alt=media" not in query) or not (opened := _opened(path)):
        document = _listing(path.strip("/"), dict(parse_qsl(query))) if os.path.isdir(path) else _facts(path)
        body = json.dumps(document or {}).encode()
        head = f"HTTP/1.1 {200 if document else 404} -\r\nContent-Length: {len(body)}\r\n\r\n"
        connection.sendall(head.encode() + body)
        return
    (file, size), byte_range = opened, request.lower().partition("range: bytes=")[2].partition("\r")[0]
    first, _, last = byte_range.partition("-")
    start, stop = int(first or 0), min(size, int(last or size) + 1)
    if byte_range:
        sent.append(stop - start)
    head = f"HTTP/1.1 {206 if byte_range else 200} -\r\nContent-Length: {stop - start}\r\n"
    connection.send(f"{head}Content-Range: bytes {start}-{stop - 1}/{size}\r\n\r\n".encode(), socket.MSG_MORE)
    while start < stop:
        try:
            start += os.sendfile(connection.fileno(), file, start, stop - start)
        except BlockingIOError:
            yield


@cache
def _opened(path):
    return os.path.isfile(path) and (os.open(path, os.O_RDONLY), os.path.getsize(path))


def _facts(path):
    if not os.path.isfile(path):
        return None
    bucket, name = str(path).split("/", 1)
    return {"bucket": bucket, "name": name, "size": os.path.getsize(path), "updated": "2026-01-01T00:00:00.000Z"}


def _listing(bucket, query):
    files = (path for path in Path(bucket).rglob("*") if path.is_file())
    return {"items": [facts for facts in map(_facts, files) if facts["name"].startswith(query.get("prefix", ""))]}
