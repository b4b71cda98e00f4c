"""A service on a Unix socket that keeps each request, and streams what a test says."""

import contextlib
import json
import queue
import socketserver
import threading
from http.server import BaseHTTPRequestHandler


class ChatStandIn(socketserver.ThreadingUnixStreamServer):
    daemon_threads = True

    def __init__(self, path):
        super().__init__(str(path), _Handler)
        self._asked = queue.SimpleQueue()
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def next(self):
        return self._asked.get(timeout=60)


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.turns = [(turn["role"], turn["content"]) for turn in self.body["messages"]]
        self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n")
        self._has_ended = threading.Event()
        self.server._asked.put(self)
        self._has_ended.wait()

    def say(self, text, finish_reason=None, kind="content"):
        self.write(
            json.dumps({"choices": [{"delta": {kind: text}, "finish_reason": finish_reason}]})
        )

    def end(self, text=""):
        self.say(text, "stop")
        self.write("[DONE]")
        self.hang_up()

    def write(self, data):
        with contextlib.suppress(BrokenPipeError):
            self.wfile.write(f"data: {data}\n\n".encode())

    def hang_up(self):
        self._has_ended.set()

    def is_left(self):
        """Waits until the caller closes the connection."""
        self.connection.settimeout(60)
        return self.connection.recv(1) == b""

    def log_message(self, *_):
        pass
