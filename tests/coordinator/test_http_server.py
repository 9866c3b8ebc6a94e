"""Limits on how a request arrives, over real sockets."""

import json
import random
import socket
import subprocess
import time
from contextlib import suppress
from http.client import HTTPResponse
from itertools import pairwise

import httpx
import pytest

from coordinator.api.limits import MAX_HEAD_BYTES
from tests.support.fake_worker import ACCEPT, ScriptedWorker, finish, say
from tests.support.models import chat_body
from tests.support.processes import TIMEOUT, Coordinator

READ_TIMEOUT = 1
POST = b"POST /api/chat HTTP/1.1\r\nHost: 127.0.0.1\r\n"
GET = b"GET /health HTTP/1.1\r\nHost: 127.0.0.1\r\n"


@pytest.fixture(scope="module")
def usual():
    with Coordinator() as coordinator:
        yield coordinator


@pytest.fixture(scope="module")
def strict():
    with Coordinator("--read-timeout", READ_TIMEOUT) as coordinator:
        yield coordinator
        assert "Traceback" not in coordinator.output


def connect(server, data):
    connection = socket.create_connection(("127.0.0.1", server.port), TIMEOUT / 4)
    connection.sendall(data)
    return connection


def answer(connection):
    response = HTTPResponse(connection)
    response.begin()
    return response.status, json.loads(response.read())


def test_the_limit_on_a_head_is_exact_and_holds_for_each_request(usual):
    def head(size):
        return (GET + b"X: ").ljust(size - 4, b"a") + b"\r\n\r\n"

    with connect(usual, b"") as connection:
        for extra, status in ((0, 200), (0, 200), (1, 431)):
            connection.sendall(head(MAX_HEAD_BYTES + extra))
            assert answer(connection)[0] == status


@pytest.mark.parametrize(
    ("start", "filler"),
    [
        (b"POST /api/chat?", b"a"),
        (POST + b"X: ", b"a"),
        (POST, b"X: a\r\n"),
        (POST + b"Transfer-Encoding: chunked\r\n\r\n0\r\n", b"X: a\r\n"),
    ],
    ids=["url", "one header", "many headers", "trailers"],
)
def test_a_client_that_sends_8_mb_of_head_gets_its_dialects_error(usual, start, filler):
    with connect(usual, start + filler * (8_000_000 // len(filler))) as connection:
        assert answer(connection) == (
            431,
            {"error": "The request's headers are over 64 KiB. Send less."},
        )


def test_a_stalled_request_gets_408_and_is_closed(strict):
    starts = [POST, POST + b"Content-Length: 9\r\n\r\n", POST + b"Content-Length: 9\r\n\r\n{"]
    for connection in [connect(strict, start) for start in starts]:
        with connection:
            status, body = answer(connection)
            assert (status, "paused for 1 s" in body["error"]) == (408, True)
            assert connection.recv(1) == b""


@pytest.mark.parametrize("start", [POST + b"X: ", POST + b"Content-Length: 99999\r\n\r\n"])
def test_a_trickle_does_not_hold_a_connection(strict, start):
    with connect(strict, start) as connection, pytest.raises(ConnectionError):
        for _ in range(600):
            connection.sendall(b"a")
            time.sleep(0.05)


def test_a_connection_with_no_request_is_closed(strict):
    silent = connect(strict, b"")
    # These cancel uvicorn's own idle timer: a blank line, and a body that follows its answer.
    blank = connect(strict, GET + b"\r\n")
    late = connect(strict, GET + b"Content-Length: 1\r\n\r\n")
    for connection in (blank, late):
        assert answer(connection)[0] == 200
        connection.sendall(b"\n")
    for connection in (silent, blank, late):
        with connection, suppress(ConnectionResetError):
            assert connection.recv(1) == b""


def test_a_slow_reply_is_no_stalled_request(strict):
    with ScriptedWorker(strict) as worker:
        worker.script = [
            ACCEPT,
            lambda: time.sleep(1.5 * READ_TIMEOUT),
            say(content="Hi."),
            finish(),
        ]
        body = json.dumps(chat_body(worker.model, stream=False)).encode()
        request = POST + b"Content-Length: %d\r\n\r\n%b" % (len(body), body)
        with connect(strict, request + GET) as connection:  # with half of the next behind it
            assert answer(connection)[1]["message"]["content"] == "Hi."


UPGRADE = b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMAAABk\r\n"
JAVA_CLIENT = """
import java.net.URI;
import java.net.http.*;

class Post {
    public static void main(String[] args) throws Exception {
        var body = HttpRequest.BodyPublishers.ofString(args[1]);
        var request = HttpRequest.newBuilder(URI.create(args[0])).POST(body).build();
        var client = HttpClient.newHttpClient();
        System.out.print(client.send(request, HttpResponse.BodyHandlers.ofString()).body());
    }
}
"""


@pytest.fixture(scope="module")
def chat(usual):
    with ScriptedWorker(usual) as worker:
        worker.script = [ACCEPT, say(content="Hi."), finish()]
        yield json.dumps(chat_body(worker.model, stream=False)).encode()


def test_curl_and_java_offer_http2_and_are_answered(usual, chat, tmp_path):
    url, source = f"{usual.url}/api/chat", tmp_path / "Post.java"
    source.write_text(JAVA_CLIENT)
    for command in (["curl", "-s", "--http2", url, "-d", chat], ["java", source, url, chat]):
        reply = subprocess.run(command, capture_output=True, check=True, timeout=TIMEOUT).stdout
        assert json.loads(reply)["message"]["content"] == "Hi."
    assert "upgrade" not in usual.output.lower()


def test_an_offer_to_upgrade_changes_nothing_however_the_bytes_arrive(usual, chat):
    sized = b"Content-Length: %d\r\n\r\n%b" % (len(chat), chat)
    chunked = b"Transfer-Encoding: chunked\r\n\r\n%x\r\n%b\r\n0\r\n\r\n" % (len(chat), chat)
    last = b"Connection: upgrade, close\r\nUpgrade: websocket\r\n"
    heads = [POST + UPGRADE + sized, GET + UPGRADE + b"\r\n", POST + UPGRADE + chunked]
    data = b"".join([*heads, POST + last + sized])
    rng = random.Random(0)
    for count in (0, 1, 3, 10, 30, len(data) - 1):
        cuts = [0, *sorted(rng.sample(range(1, len(data)), count)), len(data)]
        with connect(usual, b"") as connection:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            for start, end in pairwise(cuts):
                connection.sendall(data[start:end])
            replies = connection.makefile("rb").read()
        assert (replies.count(b"HTTP/1.1 200"), replies.count(b'"Hi."')) == (4, 3)


def test_a_stalled_offer_to_upgrade_gets_408(strict):
    with connect(strict, POST + UPGRADE + b"Content-Length: 9\r\n\r\n{") as connection:
        status, body = answer(connection)
        assert (status, "paused for 1 s" in body["error"]) == (408, True)


@pytest.mark.parametrize(
    "path", ["//api/chat", "/api//chat", "///api///chat?a=//", "/v1//chat/completions"]
)
def test_doubled_slashes_are_single(usual, chat, path):
    assert "Hi." in httpx.post(usual.url + path, content=chat, timeout=TIMEOUT).text


def test_an_escaped_slash_stays(usual):
    reply = httpx.post(f"{usual.url}//api/nodes/a%2F%2Fb/drain")
    assert "'a//b'" in reply.json()["error"]["message"]
