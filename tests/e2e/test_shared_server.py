"""A day's work on a shared server, beside one stream that never breaks."""

import json
from concurrent.futures import ThreadPoolExecutor

from click.testing import CliRunner

from runner.cli.main import main
from tests.support.accounts import bearer
from tests.support.models import chat_body, small_model
from tests.support.processes import TIMEOUT, Server, wait_for

TOKENS = 3000  # more than the new context holds


def test_keys_usage_and_a_reload_need_no_restart(tmp_path):
    def write_card(context):
        weights = json.dumps(str(small_model()))
        card = f"version = 1\ncontext = {context}\n[weights]\nllamacpp = {weights}\n"
        (tmp_path / "team.toml").write_text(card)

    def run(*words):
        there = ("--url", server.url, "--key", "root", "--home", str(server.home))
        result = CliRunner().invoke(main, [*words, *there])
        assert result.exit_code == 0, result.output
        return result.stdout

    def chat(key):
        return server.http.post("/v1/chat/completions", json=chat_body("team"), headers=bearer(key))

    def context():
        return server.http.get("/v1/models/team").json()["context_length"]

    def phases():
        return [each["phase"] for each in server.http.get("/api/requests").json()["requests"]]

    def long_stream():
        body = {"model": "team", "prompt": "Hello", "max_tokens": TOKENS, "ignore_eos": True}
        body |= {"seed": 1, "stream": True, "stream_options": {"include_usage": True}}
        return server.http.post("/v1/completions", json=body).text.strip().split("\n\n")

    write_card(4096)
    flags = ("--engine", "llamacpp", "--threads", 1, "--cards", tmp_path, "--model", "team")
    with (
        ThreadPoolExecutor(1) as reader,
        Server("runner", *flags, "--admin-key", "root", key="root") as server,
    ):
        server.wait_for_output("Try ")
        assert context() == 4096
        stream = reader.submit(long_stream)
        wait_for(lambda: stream.done() or set(phases()) - {"queued", "prefill"}, "the stream")

        key = run("keys", "add", "alice").strip()
        used = chat(key).json()["usage"]
        (row,) = json.loads(run("usage", "--json", "--name", "alice"))
        assert (row["model"], row["requests"]) == ("team", 1)
        assert row["total_tokens"] == used["total_tokens"]
        run("keys", "revoke", "alice")
        assert chat(key).status_code == 401

        write_card(2048)
        assert len(phases()) == 1, stream.result()[-3:]
        assert "team" in run("reload")
        assert context() == 2048
        assert chat("root").status_code == 200

        *_, last, done = stream.result(TIMEOUT)
        assert json.loads(last.removeprefix("data: "))["usage"]["completion_tokens"] == TOKENS
        assert done == "data: [DONE]"
