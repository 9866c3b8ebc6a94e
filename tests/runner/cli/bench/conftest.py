import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest

STREAM = (
    b'data: {"choices": [{"delta": {"content": "One two"}, "finish_reason": "stop"}]}\n\n'
    b'data: {"choices": [], "usage": {"prompt_tokens": 5, "completion_tokens": 2}}\n\n'
    b"data: [DONE]\n\n"
)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self._send(200, json.dumps({"data": [{"id": m} for m in self.server.models]}).encode())

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.bodies.append(body)
        self.server.last = (self.path, self.headers["Authorization"])
        self._send(*(self.server.answer(body) or (200, STREAM)))

    def _send(self, status, data):
        self.send_response(status)
        self.send_header("Location", "/elsewhere")
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


@pytest.fixture
def other_server():
    """Not Tutti. It keeps the bodies it is sent, and `answer` may give a status and bytes."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.models, server.bodies, server.answer = ["only"], [], lambda body: None
        Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()
