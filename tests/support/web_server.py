"""A folder behind plain HTTP."""

import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote


class WebServer(ThreadingHTTPServer):
    """Set the attributes at any time."""

    daemon_threads = True
    request_queue_size = 256

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder = folder
        self.has_ranges = self.has_versions = True
        #: What every request must have after its path, letter for letter.
        self.query = ""
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def handle_error(self, request, client_address):
        """Clients hang up on a reply that they do not want."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *args):
        pass

    def do_GET(self):
        name, _, query = self.path.partition("?")
        path = self.server.folder / unquote(name).lstrip("/")
        if query != self.server.query:
            return self.answer(403)
        if not path.is_file():
            return self.answer(404)
        data = path.read_bytes()
        headers = {"ETag": f'"{path.stat().st_mtime_ns}"'} if self.server.has_versions else {}
        if not (self.server.has_ranges and "Range" in self.headers):
            return self.answer(200, data, headers)
        first, last = map(int, re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"]).groups())
        if first >= len(data):
            return self.answer(416)
        headers["Content-Range"] = f"bytes {first}-{min(last, len(data) - 1)}/{len(data)}"
        self.answer(206, data[first : last + 1], headers)

    def answer(self, status, data=b"", headers=()):
        self.send_response(status)
        for key, value in {"Content-Length": str(len(data)), **dict(headers)}.items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(data)
