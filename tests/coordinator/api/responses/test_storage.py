"""The stored format, retention, and the files."""

import asyncio
import shutil
import sqlite3
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
from redis import Redis

from coordinator.api.responses.storage import FILE_NAME
from coordinator.api.responses.storage.record import unpack
from coordinator.api.responses.storage.sqlite import SqliteBackend
from coordinator.errors import ApiError
from tests.support.clients import PATH, ResponsesClient
from tests.support.fake_worker import ScriptedWorker
from tests.support.processes import Coordinator, RedisServer, wait_for

# Written by the first release, with every kind of item. Never regenerate it.
FORMAT_1 = Path(__file__).with_name("format_1.sqlite3")


def rows(path):
    with closing(sqlite3.connect(path)) as database:
        return database.execute("SELECT key, record FROM responses").fetchall()


@pytest.mark.parametrize("place", ["sqlite", "redis"])
def test_format_1_can_be_read_and_continued(tmp_path, place):
    [(key, record)] = rows(shutil.copy(FORMAT_1, tmp_path / "original"))
    response_id = key.removeprefix("local:")
    flags = ["--home", tmp_path, "--response-days", 1e6]
    with ExitStack() as stack:
        if place == "sqlite":
            shutil.copy(FORMAT_1, tmp_path / FILE_NAME)
        else:
            server = stack.enter_context(RedisServer())
            stack.enter_context(Redis.from_url(server.url)).set(f"tutti:responses:1:{key}", record)
            flags += ["--redis", server.url]
        coordinator = stack.enter_context(Coordinator(*flags))
        api = ResponsesClient(coordinator, stack.enter_context(ScriptedWorker(coordinator)))
        assert api.responses.retrieve(response_id).output_text == "At noon【0†L1】."
        assert len(list(api.responses.input_items.list(response_id))) == 9
        api.create("Thanks.", previous_response_id=response_id)
    *earlier, found, answer, _ = api.messages()
    assert earlier == [
        ("system", "Be exact."),
        ("user", "When is high water?"),
        ("assistant", "Ask.", 'sea__port({"n":1})', 'note({"input":"é"})', "tool_search({})"),
        ("tool", "sea__port", "Brest"),
        ("tool", "note", "Noted."),
        ("tool", "tool_search", '{"tools_now_offered":["moon"]}'),
        ("assistant", "Search.", 'browser.search({"query":"tides"})'),
    ]
    assert "Tide tables" in found[-1]
    assert answer == ("assistant", "At noon【0†L1】.")


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (zlib.compress(b'{"format": 4}'), "format 4, and this Tutti reads up to 3. Upgrade"),
        (zlib.compress(b'{"format": 1}'), "is damaged"),
        (b"not zlib", "is damaged"),
    ],
)
def test_a_record_that_cannot_be_read_says_why(data, words):
    with pytest.raises(ApiError, match=words):
        unpack(data)


def test_a_newer_file_is_left_alone(tmp_path):
    path = tmp_path / FILE_NAME
    with closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA user_version = 2")
    before = path.read_bytes()
    with pytest.raises(ApiError, match="a newer Tutti wrote it"):
        asyncio.run(SqliteBackend(path).put("key", 0, b"record"))
    assert path.read_bytes() == before


def test_the_files_are_private_and_keep_nothing_deleted(tmp_path):
    async def use(backend):
        assert (await backend.get("a"), list(tmp_path.iterdir())) == (None, [])
        for age in range(450):
            await backend.put(f"old {age}", age, b"expired" * 100)
        await backend.put("a", 1000, b"deleted" * 2000)
        await backend.put("b", 1000, b"kept")
        assert await backend.delete("a", since=0)
        await backend.sweep(before=500)
        return await backend.get("b")

    backend = SqliteBackend(tmp_path / FILE_NAME)
    assert asyncio.run(use(backend)) == b"kept"
    assert {path.stat().st_mode & 0o777 for path in tmp_path.iterdir()} == {0o600}
    on_disk = b"".join(path.read_bytes() for path in tmp_path.iterdir())
    assert b"deleted" not in on_disk
    assert b"expired" not in on_disk


def test_a_locked_file_holds_up_no_other_request(coordinator, api):
    api.create()
    with (
        closing(sqlite3.connect(coordinator.home / FILE_NAME, isolation_level=None)) as database,
        ThreadPoolExecutor(1) as pool,
    ):
        database.execute("BEGIN IMMEDIATE")
        waiting = pool.submit(api.create)
        api.worker.wait_for_requests(2)
        assert api.create(store=False)["status"] == "completed"
        assert not waiting.done()
        database.execute("COMMIT")
        assert waiting.result()["store"]


def test_responses_expire_from_both_stores(tmp_path):
    shutil.copy(FORMAT_1, tmp_path / FILE_NAME)
    with (
        RedisServer() as server,
        Redis.from_url(server.url) as redis,
        Coordinator("--home", tmp_path, "--redis", server.url, "--response-days", 1e-5) as brief,
        ScriptedWorker(brief) as worker,
    ):
        wait_for(lambda: not rows(tmp_path / FILE_NAME), "the sweep, which needs no request")
        response = ResponsesClient(brief, worker).create()
        assert response["store"]
        wait_for(lambda: not redis.keys("tutti:responses:*"), "the key to expire")
        assert brief.http.get(f"{PATH}/{response['id']}").status_code == 404
