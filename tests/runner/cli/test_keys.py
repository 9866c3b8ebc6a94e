"""`runner keys` and `runner usage`, against real coordinators."""

import csv
import io
import json

import pytest
from click.testing import CliRunner

from coordinator.security.secrets import read_secrets
from runner.cli.main import main
from tests.support.accounts import bearer
from tests.support.fake_worker import ScriptedWorker
from tests.support.models import chat_body
from tests.support.processes import Coordinator


def run(*words):
    return CliRunner().invoke(main, list(map(str, words)))


@pytest.fixture(scope="module")
def server():
    with Coordinator("--api-key", "given:5", "--admin-key", "root", key="root") as coordinator:
        yield coordinator


@pytest.fixture
def admin(server):
    def succeed(*words):
        result = run(*words, "--url", server.url, "--key", "root", "--home", server.home)
        assert result.exit_code == 0, result.output
        return result.stdout

    return succeed


def test_a_keys_life(server, admin):
    def listed():
        return next((k for k in admin("keys", "list").splitlines() if k.startswith("ann ")), "")

    def status(key):
        return server.http.get("/v1/models", headers=bearer(key.strip())).status_code

    limits = ("--rate", 60, "--model", "a*, b", "--model", "c", "--reasoning-field", "reasoning")
    first = admin("keys", "add", "ann", *limits)
    assert status(first) == 200
    assert listed().split()[:-1] == ["ann", "60", "a*,", "b,", "c", "reasoning"]
    admin("keys", "edit", "ann", "--rate", 0, "--model", "*")
    assert listed().split()[:-1] == ["ann", "-", "all", "reasoning"]
    second = json.loads(admin("keys", "replace", "ann", "--json"))["key"]
    assert (status(first), status(second)) == (401, 200)
    admin("keys", "revoke", "ann")
    assert (status(second), listed()) == (401, "")


def test_usage_has_three_forms_and_names_stay_text(server, admin):
    names = ['=HYPERLINK("x","y")', "@a;+b", "a,b", "é/../<b>"]
    with ScriptedWorker(server) as worker:
        for name in names:
            key = bearer(admin("keys", "add", name).strip())
            server.http.post("/v1/chat/completions", json=chat_body(worker.model), headers=key)
    rows = json.loads(admin("usage", "--json", "--days", 2))
    assert [(row["key"], row["requests"]) for row in rows] == [(name, 1) for name in names]
    cells = list(csv.DictReader(io.StringIO(admin("usage", "--format", "csv"))))
    assert [row["key"] for row in cells] == [f"'{names[0]}", "'@a;'+b", *names[2:]]
    assert [int(row["total_tokens"]) for row in cells] == [row["total_tokens"] for row in rows]
    table = admin("usage", "--by", "key", "--name", "a,b", "--name", names[3]).splitlines()
    assert [line.split()[:2] for line in table] == [
        ["KEY", "REQUESTS"],
        ["a,b", "1"],
        [names[3], "1"],
        ["Total", "2"],
    ]
    assert admin("usage", "--until", "2020-01-01", "--json").strip() == "[]"


def test_a_refusal_names_the_flag_for_the_key(server):
    for key in ([], ["--key", "given"]):
        result = run("keys", "list", "--url", server.url, "--home", server.home, *key)
        assert result.exit_code == 1
        assert "as --key" in result.stderr
        assert "runner keys" not in result.stderr


def test_generated_keys_are_not_printed_where_given_ones_replace_them(server, admin):
    for output in (run("keys", "--home", server.home).stdout, admin("keys")):
        assert "tutti-" not in output
        assert output.endswith(f"runner --join {server.address}\n")


def test_what_is_printed_is_what_the_coordinator_accepts(tmp_path):
    before = run("keys", "--home", tmp_path).stdout
    secrets = read_secrets(tmp_path)
    assert secrets.api_key in before and ":50051 --join-token" in before
    flags = ("--host", "0.0.0.0", "--advertise", "mini.lan", "--home", tmp_path, "--api-key", "a")
    with Coordinator(*flags, key=secrets.admin_key) as server:
        join = server.http.get("/api/join").json()["command"]
        for where in ([], ["--url", server.url]):
            output = run("keys", "--home", tmp_path, *where).stdout
            assert secrets.api_key not in output
            assert secrets.admin_key in output and join in output


def test_on_a_keyless_server_the_first_key_leaves_these_commands_working():
    with Coordinator() as server:
        assert "None is needed" in run("keys", "--home", server.home).stdout
        assert read_secrets(server.home) is None
        there = ("--url", server.url, "--home", server.home)
        added = run("keys", "add", "ann", *there)
        assert "From now on" in added.stderr
        assert read_secrets(server.home).admin_key in added.stderr
        assert "ann" in run("keys", "list", *there).stdout
        assert read_secrets(server.home).admin_key in run("keys", "--home", server.home).stdout
        assert added.stdout.strip() not in server.output
