"""A web site on loopback, with a SearXNG search of itself, for the browser tools to visit."""

import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from urllib.parse import urlsplit

HTML = "text/html; charset=utf-8"


def article(title, *paragraphs):
    body = "".join(f"<p>{paragraph}</p>" for paragraph in paragraphs)
    return (
        f"<!doctype html><html><head><title>{title}</title><script>tracker()</script></head><body>"
        '<nav><a href="/menu">Site menu</a></nav>'
        f"<main><article><h1>{title}</h1>{body}</article></main>"
        "<footer>Cookie notice</footer></body></html>"
    )


class Site(ThreadingTCPServer):
    """Use it in `with`. `requests` holds the path and headers of each that came."""

    daemon_threads = True

    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.port = self.server_address[1]
        self.host = f"127.0.0.1:{self.port}"
        self.url = f"http://{self.host}"
        self.requests = []
        self.pages = {}

    def serve(self, path, body, kind=HTML, status=200, **headers):
        """`body` is text, bytes, or a function that gives pieces of bytes. Returns the URL."""
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        self.pages[path] = (status, headers | ({"Content-Type": kind} if kind else {}), body)
        return self.url + path

    def redirect(self, path, target):
        return self.serve(path, "", status=302, Location=target)

    def finds(self, *hits, **fields):
        """What every search gives: (URL, title, snippet) for each hit."""
        results = [dict(zip(("url", "title", "content"), hit, strict=True)) for hit in hits]
        self.serve("/search", json.dumps({"results": results, **fields}), "application/json")

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((self.path, self.headers))
        missing = (404, {"Content-Type": HTML}, "<title>Not found</title>")
        status, headers, body = self.server.pages.get(urlsplit(self.path).path, missing)
        with suppress(OSError):
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            for piece in body() if callable(body) else [body]:
                self.wfile.write(piece.encode() if isinstance(piece, str) else piece)

    def do_POST(self):
        self.do_GET()

    def log_message(self, *_):
        pass
