"""What `runner` says when it starts, or cannot."""

import shlex
import socket
import subprocess
import sys

import click
import pytest
from click.testing import CliRunner

from coordinator.cli import main as coordinator_command
from runner.cli.main import main as runner_command
from tests.support.models import ANSWER, small_model
from tests.support.processes import Process, Runner

ANY_PORTS = ("--port", 0, "--grpc-port", 0)


def error_from(program, *arguments):
    with Process(program, *arguments) as process:
        assert process.exit_status() == 1
        errors = [line for line in process.output.splitlines() if " info " not in line]
    assert len(errors) == 1, errors
    return errors[0]


def test_start_up_names_model_engine_and_device_and_its_curl_line_works():
    with Runner("llamacpp", {"it's": small_model()}, "--ask", "Hello") as runner:
        runner.wait_for_output(ANSWER)
        lines = dict(line.split(None, 1) for line in runner.output.splitlines() if " " in line)
        assert lines["Model"].startswith("it's, ")
        assert lines["Engine"].startswith("llamacpp on ")
        assert lines["API"] == f"{runner.url}/v1"
        done = subprocess.run(shlex.split(lines["Try"]), capture_output=True, text=True)
        assert '"chat.completion"' in done.stdout


@pytest.mark.parametrize("program", ["runner", "coordinator"])
@pytest.mark.parametrize("flag", ["--port", "--grpc-port"])
def test_a_busy_port_gets_one_line(program, flag):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        error = error_from(program, *ANY_PORTS, flag, port)
    assert str(port) in error
    assert flag in error


@pytest.mark.parametrize("kept", [0, 0.001, 0.9])
def test_a_corrupt_model_gets_one_line(tmp_path, kept):
    whole = small_model().read_bytes()
    (path := tmp_path / "cut.gguf").write_bytes(whole[: int(len(whole) * kept)])
    assert "cut" in error_from("runner", *ANY_PORTS, "--engine", "llamacpp", "--model", path)


def test_a_missing_engine_gets_one_line():
    program = "import sys; sys.modules['mlx_lm'] = None; from runner.cli.main import main; main()"
    command = [sys.executable, "-c", program, "--engine", "mlx"]
    done = subprocess.run(command, capture_output=True, text=True)
    (line,) = done.stderr.splitlines()
    assert "pip install '.[mlx]'" in line


@pytest.mark.parametrize(
    ("arguments", "cure"),
    [
        ("--slots 0", "--slots"),
        ("--batch-size 0", "--batch-size"),
        ("--wired-memory 12", "such as 512M or 12G"),
        ("--memory 12", "such as 512M or 12G"),
        ("--join http://box:1", "HOST:PORT"),
        ("--join box:99999", "HOST:PORT"),
        ("--join-token tutti1.cut", "runner keys"),
        ("--alias claude", "PATTERN=MODEL"),
        ("--cors example.com", "https://app.example.com"),
        ("--cors *", "--api-key"),
        ("--engine mlx --gpu-layers 3", "--engine llamacpp"),
        ("--join box.example", "needs --join-token"),
        ("--port 9 status", "runner status --port"),
        ("--name 'a\nb'", "letters, digits"),
    ],
)
def test_a_bad_flag_names_its_cure(arguments, cure):
    with Process("runner", *shlex.split(arguments)) as process:
        assert process.exit_status() in (1, 2)
        assert cure in process.output


def options_under(command):
    yield from (option for option in command.params if isinstance(option, click.Option))
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            yield from options_under(command.get_command(context, name))


def test_every_flag_has_a_variable():
    for option in [*options_under(runner_command), *options_under(coordinator_command)]:
        if (flag := option.opts[0]) != "--version":
            assert option.envvar.startswith("TUTTI_")
            assert option.envvar.endswith(flag[1:].replace("-", "_").upper())


def test_help_lists_the_commands():
    listed = CliRunner().invoke(runner_command, ["--help"]).output.partition("Commands:")[2]
    names = {line.split()[0] for line in listed.strip().splitlines()}
    assert {"chat", "models", "pull", "show", "status", "drain", "keys", "shard"} <= names
