import json

import pytest
from click.testing import CliRunner

from runner.cli.main import main
from tests.support.processes import free_port

ONE = ("--only", "prose", "--concurrency", "1", "--rounds", "1")


def bench(url, *flags):
    return CliRunner().invoke(main, ["bench", "--url", url, *map(str, flags)])


@pytest.fixture(autouse=True)
def leave_logging_alone(monkeypatch):
    monkeypatch.setattr("runner.cli.main.configure_logs", lambda *_: None)


def test_every_workload_runs_on_tutti(scripted):
    sizes = ("--concurrency", "1,2", "--agents", 2, "--turns", 2, "--prompt-tokens", 90)
    result = bench(scripted().url, "--model", "harmony", "--rounds", 2, "--json", *sizes)
    assert result.exit_code == 0, result.output
    results = json.loads(result.stdout)["results"]
    assert list(results) == ["prose-1", "prose-2", "edit", "agents", "cached", "pause"]
    assert all(len(rounds) == 2 for rounds in results.values())
    assert results["prose-2"][0]["tokens"] == 2 * results["prose-1"][0]["tokens"] > 0
    assert results["edit"][0]["copied"] == 0
    for name in ("agents", "cached"):
        assert 90 < results[name][0]["cached_tokens"] < results[name][0]["prompt_tokens"]
    assert results["pause"][0]["pause_ms"] > 0
    assert "ms of silence" in result.stderr


def test_of_several_models_one_must_be_chosen(scripted):
    result = bench(scripted().url, *ONE)
    assert result.exit_code == 1
    assert "choose a --model" in result.output
    assert "harmony" in result.output


@pytest.mark.parametrize(
    ("given", "path"),
    [
        ("", "/v1"),
        ("/", "/v1"),
        ("/v1/", "/v1"),
        ("/v1/chat/completions", "/v1"),
        ("/v1beta/openai", "/v1beta/openai"),
    ],
)
def test_a_url_may_be_a_host_a_base_or_the_whole_path(other_server, given, path):
    result = bench(other_server.url.removeprefix("http://") + given, "--key", "sesame", *ONE)
    assert "tokens/s" in result.stdout
    assert other_server.last == (f"{path}/chat/completions", "Bearer sesame")


def test_a_password_in_the_url_is_not_printed(other_server):
    result = bench(other_server.url.replace("//", "//me:sesame@"), "--json", *ONE)
    assert result.exit_code == 0
    assert "sesame" not in result.output


def test_a_seed_repeats_the_prompts_and_none_makes_new_ones(other_server):
    def sent(*flags):
        other_server.bodies.clear()
        bench(other_server.url, "--only", "edit,cached", "--prompt-tokens", 90, *flags)
        return [json.dumps(body["messages"]) for body in other_server.bodies[1:]]

    assert sent("--seed", 0) == sent("--seed", 0)
    assert len(set(sent("--seed", 0))) == 9
    assert sent() != sent()


def test_body_adds_and_removes_fields(other_server):
    bench(other_server.url, "--body", '{"top_k": 40, "temperature": null}', *ONE)
    assert other_server.bodies[-1]["top_k"] == 40
    assert "temperature" not in other_server.bodies[-1]


def test_a_server_that_wants_max_completion_tokens_gets_it(other_server):
    refusal = b'{"error": {"message": "Use max_completion_tokens instead."}}'
    other_server.answer = lambda body: "max_tokens" in body and (400, refusal)
    assert bench(other_server.url, "--tokens", 77, *ONE).exit_code == 0
    assert other_server.bodies[-1]["max_completion_tokens"] == 77


@pytest.mark.parametrize(
    ("status", "data", "words"),
    [
        (401, b'{"error": {"message": "No key"}}', "401 (No key): give a valid --key"),
        (404, b'{"detail": "Not Found"}', "check --url and --model"),
        (502, b"<h1>Bad\n\x1b[2Jgateway</h1>", "502 (<h1>Bad \\x1b[2Jgateway</h1>)"),
        (307, b"", "redirect to /elsewhere"),
        (200, b"<html>", "did not stream a reply to its end"),
        (200, b'data: {"choices": [{"delta": {"content": "cut"}}]}\n\n', "to its end"),
        (200, b"data: [DONE]\n\n", "reports no usage"),
        (200, b"data: [1]\n\n", "does not answer as OpenAI's API does"),
        (200, b'data: {"error": "out of memory"}\n\n', "failed midway: out of memory"),
    ],
)
def test_a_bad_answer_is_explained_and_gives_no_figure(other_server, status, data, words):
    other_server.answer = lambda body: (status, data)
    result = bench(other_server.url, *ONE)
    assert (result.exit_code, result.stdout) == (1, "")
    assert words in result.stderr


@pytest.mark.parametrize("refused", [1, 1024], ids=["the long prompt", "the stream"])
def test_either_side_of_a_pause_can_fail_without_a_hang(other_server, refused):
    other_server.answer = lambda body: body["max_tokens"] == refused and (400, b"too long")
    result = bench(other_server.url, "--only", "pause")
    assert result.exit_code == 1
    assert "too long" in result.stderr


def test_a_missing_server_is_explained():
    assert "start the server" in bench(f"127.0.0.1:{free_port()}").stderr


@pytest.mark.parametrize(
    "flags",
    [
        ("--only", "poetry"),
        ("--concurrency", "1,0"),
        ("--body", "[]"),
        ("--key", "clé"),
        ("--url", "ftp://127.0.0.1"),
        ("--url", "127.0.0.1:port"),
    ],
)
def test_a_bad_flag_is_named_before_anything_is_sent(other_server, flags):
    result = bench(other_server.url, *flags)
    assert result.exit_code in (1, 2)
    assert flags[0] in result.stderr
    assert not other_server.bodies
