"""The settings file, as the commands read it."""

import codecs
import re
from ipaddress import ip_network

import click
import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

from coordinator.cli import main as coordinator
from coordinator.errors import StartupError
from coordinator.settings_file import RunningSettings
from runner.cli.client import with_client
from runner.cli.main import main as runner
from runner.cli.saved_settings import with_settings
from tests.support.models import ROOT

(EXAMPLE,) = re.findall(r"(?s)```toml\n(.*?)```", (ROOT / "docs" / "settings.md").read_text())


@pytest.fixture(autouse=True)
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("TUTTI_HOME", str(tmp_path))
    monkeypatch.setattr("runner.cli.main.configure_logs", lambda *_: None)
    (path := tmp_path / "settings.toml").touch(0o600)
    return path


def started(*arguments, command=runner):
    return RunningSettings(command.make_context("test", [*map(str, arguments)]))


def flags(*arguments, **options):
    return started(*arguments, **options).flags


def test_the_manuals_example(file, tmp_path):
    file.write_text(EXAMPLE)
    expected = {
        "host": "0.0.0.0",
        "cards": tmp_path / "cards",
        "models": ("gpt-oss-20b", f"ours={tmp_path}/weights/ours.gguf"),
        "idle_timeout": 1800,
        "aliases": (("claude-*", "gpt-oss-20b"),),
        "api_keys": ("a-long-random-key",),
        "trusted_subnets": (ip_network("192.168.1.0/24"),),
    }
    assert expected.items() <= flags().items()


@pytest.mark.parametrize(
    ("text", "arguments"),
    [
        ("grpc_port = 7", "--grpc-port 7"),
        ("GRPC-Port = ' 7 '", "--grpc-port 7"),
        ("keep_alive = 0.5", "--keep-alive 0.5"),
        ("memory = '24G'\ncache_disk = 0", "--memory 24G --cache-disk 0"),
        ("speculate = false\nfetch_urls = true", "--no-speculate --fetch-urls"),
        ("fetch_urls = false\napi_key = []\njoin = []", ""),
        ("engine = 'MLX'\nflash_attention = true", "--engine mlx --flash-attention on"),
        ("cpu_moe = 'all'\nidle_timeout = 300", "--cpu-moe all --idle-timeout 5m"),
        ("api_key = 'a'", "--api-key a"),
        ("api_keys = ['a', 'b:60']", "--api-key a --api-key b:60"),
        ("join = ['a:1', 'b:2']", "--join a:1,b:2"),
        ("[alias]\n'gpt-4*' = 'a'\no3 = 'b'", "--alias gpt-4*=a --alias o3=b"),
        ("[model]\nours = 'owner/repo:Q8_0'", "--model ours=owner/repo:Q8_0"),
        ("port = 1\n[node]\nslots = 2", "--port 1 --slots 2"),
    ],
)
def test_a_key_means_what_its_flag_does(file, text, arguments):
    expected = flags(*arguments.split())
    file.write_text(text)
    assert flags() == expected


@pytest.mark.parametrize("command", [runner, coordinator])
def test_every_flag_is_a_key(file, command):
    for option in command.params:
        if option.name not in ("version", "settings_file"):
            file.write_text(f"{option.opts[0].split('/')[0][2:]} = 2020-01-01")
            with pytest.raises(StartupError, match="bad value"):
                flags(command=command)


def test_a_flag_wins_over_a_variable_and_that_over_the_file(file, monkeypatch):
    file.write_text("port = 1\nslots = 1\ncontext = 1\napi_key = ['a', 'b']\nspeculate = false")
    monkeypatch.setenv("TUTTI_PORT", "2")
    monkeypatch.setenv("TUTTI_SLOTS", "2")
    running = started("--port", 8000, "--api-key", "c", "--speculate")
    names = ("port", "slots", "context", "api_keys", "speculate")
    assert [running.flags[name] for name in names] == [8000, 2, 1, ("c",), True]
    assert running.read()[1] == ["port", "slots", "api_key", "speculate"]


def test_relative_paths_start_at_the_file(tmp_path, monkeypatch):
    monkeypatch.delenv("TUTTI_HOME")
    (tmp_path / "etc" / "weights" / "ours").mkdir(parents=True)
    (tmp_path / "etc" / "card").mkdir()
    (path := tmp_path / "etc" / "other.toml").write_text(
        "home = 'state'\nmodel = ['weights/ours:Q8_0', 'a=../a.gguf', 'b.gguf', 'card', 'own/repo']"
    )
    found = flags("--settings", path)
    assert found["home"] == path.with_name("state")
    local = (f"{path.parent}/weights/ours:Q8_0", f"a={tmp_path}/a.gguf", f"{path.parent}/b.gguf")
    assert found["models"] == (*local, "card", "own/repo")


def test_only_the_default_file_may_be_missing_and_only_from_the_start(file, tmp_path):
    running = started()
    file.unlink()
    assert flags()["port"] == 8000
    for read in (running.read, lambda: flags("--settings", tmp_path / "none.toml")):
        with pytest.raises(StartupError, match="cannot read this settings file"):
            read()


@pytest.mark.parametrize(
    "save",
    [
        lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode().rstrip(),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    ],
    ids=["notepad", "cr", "powershell"],
)
def test_it_reads_the_same_however_it_was_saved(file, save):
    file.write_text(EXAMPLE)
    expected = flags()
    file.write_bytes(save(EXAMPLE))
    assert flags() == expected


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("contxt = 1", ["`contxt`", "nearest valid key is `context`"]),
        ("[server]\nport = 1", ["`server.port`", "`port`"]),
        ("[node]\nslot = 1", ["`slot`", "`slots`"]),
        ("no_speculate = true", ["`speculate`"]),
        ("port = 70000", ["`port`", "65535"]),
        ("port = 1.5", ["`port`", "integer"]),
        ("port = [1]", ["`port`", "a number"]),
        ("keep_alive = nan", ["`keep_alive`"]),
        ("memory = 12", ["`memory`", "512M or 12G"]),
        ("idle_timeout = 'soon'", ["`idle_timeout`", "5m"]),
        ("trusted_subnet = 'lan'", ["`trusted_subnet`", "192.168.1.0/24"]),
        ("api_key = true", ["`api_key`", "no switch"]),
        ("api_key = ''", ["`api_key`", "empty"]),
        ("tls_cert = 'none.pem'", ["`tls_cert`", "does not exist"]),
        ("[alias]\ngpt-3.5 = 'a'", ["`alias`", "quotes"]),
        ("api_key = 'a'\napi-key = 'b'", ["`api_key`", "twice"]),
        ("version = 2\nnew_key = 1", ["`version` is 2", "version 1"]),
        ("host = 0.0.0.0", ["not valid TOML", "line 1"]),
        ("port = 1\nhost =\xa0'a'", ["line 2", "no-break spaces"]),
        ("host = \u201ca\u201d", ["curly quotes"]),
        ("name = 'caf\udce9'", ["UTF-8"]),
    ],
)
def test_a_wrong_file_gets_one_line_with_its_key(file, text, words):
    file.write_bytes(text.encode(errors="surrogateescape"))
    result = CliRunner().invoke(runner, [])
    (line,) = result.output.splitlines()
    assert result.exit_code == 1 and line.startswith(f"Error: {file}: ")
    assert all(word in line for word in words), line


@settings(max_examples=60)
@given(st.integers(0, len(EXAMPLE)), st.integers(0, 9), st.text("[]{}=.\"'\n 01e-~\\", max_size=4))
def test_no_typo_gives_a_traceback(file, at, lost, typed):
    file.write_text(EXAMPLE[:at] + typed + EXAMPLE[at + lost :])
    try:
        assert isinstance(flags()["port"], int)
    except StartupError as error:
        assert str(error).startswith(f"{file}: ")


def test_a_coordinator_skips_the_nodes_table_and_refuses_its_keys_elsewhere(file):
    file.write_text("port = 1\n[node]\njoin = 'a:1'")
    assert flags(command=coordinator)["port"] == 1
    file.write_text("slots = 1")
    assert "a node's keys go under [node]" in CliRunner().invoke(coordinator).output


@pytest.mark.parametrize(
    ("text", "mode", "warned"),
    [
        ("admin_key = 'hush'", 0o644, True),
        ("redis = 'redis://:hush@box'", 0o640, True),
        ("admin_key = 'hush'", 0o600, False),
        ("redis = 'redis://box'", 0o644, False),
    ],
)
def test_keys_that_others_can_read_get_a_warning(file, caplog, text, mode, warned):
    file.write_text(text)
    file.chmod(mode)
    started().log_start()
    assert ("chmod 600" in caplog.text) == warned and "hush" not in caplog.text


def test_a_subcommand_sees_the_flags_that_it_shares(tmp_path):
    (tmp_path / "cards").mkdir()
    (tmp_path / "cards" / "ours.toml").write_text("extends = 'Qwen3-8B'\ncontext = 1234")
    (path := tmp_path / "other.toml").write_text("cards = 'cards'\nengine = 'mlx'\nmodel = 'a'")
    shown = CliRunner().invoke(runner, ["show", "ours", "--settings", str(path)]).output
    assert "1234" in shown and "mlx-community/Qwen3-8B-4bit" in shown


@click.command()
@with_client
def connect(client):
    click.echo(f"{client} {client.key} {click.get_current_context().params['key']}")


@pytest.mark.parametrize(
    ("text", "arguments", "printed"),
    [
        ("host = '0.0.0.0'\nport = 9\nadmin_key = 'k'", "", "http://127.0.0.1:9 k None"),
        ("admin_key = 'k'", "--url localhost:7", "http://localhost:7 k None"),
        ("admin_key = 'k'", "--key mine", "http://127.0.0.1:8000 mine mine"),
        ("admin_key = 'k'", "--url box.example:7", "http://box.example:7 None None"),
        ("prot = 9", "--url localhost:7", "http://localhost:7 None None"),
    ],
)
def test_a_client_finds_the_files_coordinator_and_keeps_its_key_from_others(
    file, capsys, text, arguments, printed
):
    file.write_text(text)
    command = with_settings(connect, runner)
    parent = runner.make_context("runner", [])
    command.invoke(command.make_context("connect", arguments.split(), parent))
    assert capsys.readouterr().out.strip() == printed
