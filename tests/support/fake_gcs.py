"""Enough of Google Cloud Storage for the real gcsfs and obstore, with faults and latency to order."""

import gzip
import itertools
import json
import random
import re
import socket
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

_ROUTE = re.compile(r"(/download|/upload)?/storage/v1/b/([^/]+)(/o)?/?([^/]*)(?:/rewriteTo/b/[^/]+/o/(.+))?")


class FakeGcs(ThreadingHTTPServer):
    """One bucket, named "bucket". Set the attributes at any time."""

    daemon_threads = True
    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.objects, self.uploads, self.log, self.connections = {}, {}, [], set()
        self.latency, self.page_size = 0.0, 50
        #: The shares of requests that fail or are cut short, and of shard reads with a flipped bit.
        self.faults = self.flips = 0.0
        #: The share of ranges that get the object's first bytes instead.
        self.wrong_ranges = 0.0
        #: So many of the next downloads by the XML path get no answer.
        self.stalls = 0
        #: The headers of each download by the XML path. Given its name, a status to answer with instead, or None.
        self.xml_requests, self.refuse_xml = [], lambda name: None
        #: Given (method, name), a status to answer with instead, or None.
        self.refuse = lambda method, name: None
        #: The names of objects that are stored with Content-Encoding: gzip.
        self.gzipped = set()
        self.random, self.numbers, self.lock = random.Random(0), itertools.count(1), threading.Lock()
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def stop(self):
        self.shutdown()
        self.server_close()
        for connection in list(self.connections):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def handle_error(self, request, client_address):
        """Clients hang up in mid-reply whenever a loader is closed."""

    def put(self, name, data):
        self.objects[name] = data, next(self.numbers)

    def describe(self, name):
        data, generation = self.objects[name]
        stamp = "2026-01-01T00:00:00.000Z"
        facts = {"size": str(len(data)), "generation": str(generation), "updated": stamp, "timeCreated": stamp}
        if name in self.gzipped:
            facts["contentEncoding"] = "gzip"
        return {"kind": "storage#object", "bucket": "bucket", "name": name, **facts}

    def downloads(self, part=""):
        """The sizes of the downloads whose name contains ``part``."""
        return [size for method, name, size in self.log if method == "DOWNLOAD" and part in name]


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *args):
        pass

    def handle(self):
        self.server.connections.add(self.connection)
        try:
            super().handle()
        finally:
            self.server.connections.discard(self.connection)

    def serve(self):
        server, url = self.server, urlsplit(self.path)
        query, body = dict(parse_qsl(url.query)), self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if route := _ROUTE.fullmatch(url.path):
            kind, bucket, objects, name, target = route.groups()
        else:  # the XML path, by which obstore downloads
            kind, objects, target, (_, bucket, name) = "/download", None, None, url.path.split("/", 2)
        name, method = unquote(name), "DOWNLOAD" if kind == "/download" else self.command
        with server.lock:
            stalls = not route and server.stalls > 0
            server.stalls -= stalls
        time.sleep(3600 if stalls else server.latency)
        with server.lock:
            luck, headers = server.random.random(), {}
            status = 404 if bucket != "bucket" else 503 if luck < server.faults / 2 else server.refuse(method, name)
            if not route:
                server.xml_requests.append(self.headers)
                status = server.refuse_xml(name) or status
            if status:
                reply = {"error": {"code": status, "message": "Anonymous caller" if status == 401 else "refused"}}
            elif kind == "/upload":
                status, reply, headers = self.upload(query, body)
            elif not name:
                status, reply = 200, self.listing(query) if objects else {"kind": "storage#bucket", "name": bucket}
            else:
                status, reply = self.one_object(method, name, target and unquote(target))
            if status == 206:
                first = int(re.search(r"\d+", self.headers["Range"])[0])
                headers = {"Content-Range": f"bytes {first}-{first + len(reply) - 1}/{len(server.objects[name][0])}"}
                if luck < server.wrong_ranges:
                    reply = server.objects[name][0][: len(reply)]
            data = json.dumps(reply).encode() if isinstance(reply, dict) else reply
            if data and "/c/" in name and method == "DOWNLOAD" and status < 300 and 1 - luck < server.flips:
                data = bytes([data[0] ^ 1]) + data[1:]
            server.log.append((method, name, len(data)))
        self.send_response(status)
        for key, value in {"Content-Type": "application/json", "Content-Length": len(data), **headers}.items():
            self.send_header(key, str(value))
        self.end_headers()
        # The request has had its effect, but the client never hears so.
        self.close_connection = status != 503 and luck < server.faults and len(data) > 1
        self.wfile.write(data[: len(data) // 2] if self.close_connection else data)

    do_GET = do_POST = do_PUT = do_DELETE = serve

    def one_object(self, method, name, target):
        server = self.server
        if name not in server.objects:
            return 404, {"error": {"code": 404, "message": "No such object"}}
        data = server.objects[name][0]
        if target:
            server.put(target, data)
            return 200, {"done": True, "resource": server.describe(target)}
        if method == "DELETE":
            del server.objects[name]
            return 204, b""
        if method == "GET":
            return 200, server.describe(name)
        if name in server.gzipped:  # it is unpacked on the way, and no range is heeded
            return 200, gzip.decompress(data)
        if "Range" not in self.headers:
            return 200, data
        first, last = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"]).groups()
        if int(first) >= len(data):
            return 416, {"error": {"code": 416, "message": "Request range not satisfiable"}}
        return 206, memoryview(data)[int(first) : int(last or len(data)) + 1]

    def listing(self, query):
        prefix, delimiter = query.get("prefix", ""), query.get("delimiter")
        names = {name for name in self.server.objects if name.startswith(prefix)}
        if delimiter:
            names = {prefix + "".join(name[len(prefix) :].partition(delimiter)[:2]) for name in names}
        names = sorted(name for name in names if name > query.get("pageToken", ""))
        page = names[: min(self.server.page_size, int(query.get("maxResults", 1000)))]
        reply = {
            "kind": "storage#objects",
            "items": [self.server.describe(name) for name in page if name in self.server.objects],
            "prefixes": [name for name in page if name not in self.server.objects],
        }
        return reply | ({"nextPageToken": page[-1]} if len(page) < len(names) else {})

    def upload(self, query, body):
        server = self.server
        if "upload_id" in query:
            name, exclusive, data = server.uploads[query["upload_id"]]
            first, total = re.fullmatch(r"bytes (?:(\d+)-\d+|\*)/(\d+|\*)", self.headers["Content-Range"]).groups()
            data[int(first or len(data)) :] = body
            if total == "*" or len(data) < int(total):
                return 308, b"", {"Range": f"bytes=0-{len(data) - 1}"}
        elif query["uploadType"] == "resumable":
            key = str(next(server.numbers))
            server.uploads[key] = json.loads(body)["name"], query.get("ifGenerationMatch") == "0", bytearray()
            return 200, b"", {"Location": f"{server.url}/upload/storage/v1/b/bucket/o?upload_id={key}"}
        else:
            parts = re.fullmatch(rb"(--\S+)\r?\n.*?\r?\n\r?\n(.*?)\r?\n\1.*?\r?\n\r?\n(.*)\n\1--\s*", body, re.DOTALL)
            name, exclusive, data = json.loads(parts[2])["name"], query.get("ifGenerationMatch") == "0", parts[3]
        if exclusive and name in server.objects:
            return 412, {"error": {"code": 412, "message": "Precondition failed"}}, {}
        server.put(name, bytes(data))
        return 200, server.describe(name), {}
