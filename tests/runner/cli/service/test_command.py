"""No test reaches this machine's service manager: PATH leads only to programs that take notes."""

import os
import plistlib
import re
import shlex
import signal
import stat
import sys
from types import SimpleNamespace

import httpx
import pytest
from click.testing import CliRunner

from coordinator.security.secrets import read_secrets
from runner.cli.main import main
from runner.cli.service import command
from tests.runner.models.test_external import add_to_ollama
from tests.support.models import ANSWER, answer_from, small_model
from tests.support.processes import BIN, TIMEOUT, Process, free_port

TOKEN = f"tutti1.{'s' * 32}.{'p' * 43}"


class User:
    def __init__(self, home, monkeypatch):
        self.home, self._monkeypatch = home, monkeypatch
        self.units = home / ".config" / "systemd" / "user"
        self.agent = home / "Library" / "LaunchAgents" / "local.tutti.plist"
        (home / "bin").mkdir(parents=True)
        (home / "bin" / "sh").symlink_to("/bin/sh")
        for name in ("systemctl", "loginctl", "launchctl"):
            self.provide(name, '[ "$1" != print ]')
        for name in list(os.environ):
            monkeypatch.delenv(name)
        monkeypatch.setenv("HOME", str(home))
        monkeypatch.setenv("PATH", str(home / "bin"))
        monkeypatch.setattr(sys, "argv", [str(BIN / "runner")])
        monkeypatch.setattr("runner.cli.main.configure_logs", lambda *_: None)
        monkeypatch.chdir(home)
        self.on("darwin")

    def on(self, platform):
        self._monkeypatch.setattr(
            command, "sys", SimpleNamespace(platform=platform, stdout=sys.stdout)
        )

    def provide(self, name, script):
        program = self.home / "bin" / name
        program.write_text(f'#!/bin/sh\necho {name} "$@" >> "$HOME/calls"\n{script}\n')
        program.chmod(0o755)

    def run(self, *arguments, **options):
        return CliRunner().invoke(main, ["service", *map(str, arguments)], **options)

    def install(self, *flags, **options):
        result = self.run("install", *flags, **options)
        assert result.exit_code == 0, result.output
        self.output = result.output
        return plistlib.loads(self.agent.read_bytes()) if self.agent.exists() else None

    @property
    def calls(self):
        notes = self.home / "calls"
        return notes.read_text().splitlines() if notes.exists() else []


@pytest.fixture
def user(tmp_path, monkeypatch):
    return User(tmp_path / "Zoë's 100% $home", monkeypatch)


def flags_of(agent, monkeypatch):
    """What `runner` reads when the service starts it, in another folder."""
    with monkeypatch.context() as changes:
        changes.chdir("/")
        for name, value in agent["EnvironmentVariables"].items():
            changes.setenv(name, value)
        return main.make_context("runner", agent["ProgramArguments"][1:]).params


@pytest.mark.parametrize(
    "line",
    [
        "",
        "--model gpt-oss-20b --model small=Qwen3-8B:Q8_0 --model owner/repo:Q4_K_M --slots 3",
        "--engine llamacpp --cpu-moe --gpu-layers 0 --no-speculate --ignore-fit --memory 1.5G",
        '--engine llamacpp --cpu-moe 5 --speculate --name "Zoë\'s Mac" --probe-port 8001',
        "--batch-size 4096 --wired-memory 0 --no-keep-awake --share-cache --read-timeout 7",
        f"--join a:1,[::1]:2 --join-token {TOKEN} --drain-timeout inf",
        "--host :: --api-key -one --api-key two:60 --admin-key '$x\"' --redis redis://:p@r",
        "--model gpt-oss-20b --draft mtp --idle-timeout 5m --flash-attention off",
        "--trusted-subnet 10.0.0.0/8 --trusted-subnet ::1 --model gpt-oss-20b --draft owner/repo",
        "--alias '-a *=b' --alias '<c>&=d' --cors https://a.example --hosted-search --port 0",
    ],
)
def test_the_service_reads_the_flags_that_were_given(user, monkeypatch, line):
    agent = user.install(*shlex.split(line))
    assert flags_of(agent, monkeypatch) == main.make_context("runner", shlex.split(line)).params
    assert agent["ProgramArguments"][0] == str(BIN / "runner")
    assert user.calls == []


def test_paths_are_made_absolute(user, monkeypatch):
    for name in ("a=b.gguf", "c d.gguf", "gpt-oss-20b"):
        (user.home / name).touch()
    models = ["a=b.gguf", "mine=./c d.gguf", "gpt-oss-20b"]
    given = [f"--model={model}" for model in models]
    flags = flags_of(user.install("--engine=llamacpp", "--home=keys", *given), monkeypatch)
    assert flags["models"] == (f"{user.home}/a=b.gguf", f"mine={user.home}/c d.gguf", "gpt-oss-20b")
    assert flags["home"] == user.home / "keys"


def test_settings_in_the_environment_are_carried_and_nothing_else(user):
    shell = {"TUTTI_SLOTS": "7", "TUTTI_API_KEY": "a b", "HF_HOME": "/big", "AWS_SECRET": "x"}
    agent = user.install(env=shell)
    assert agent["ProgramArguments"][1:] == ["--slots=7"]
    assert agent["EnvironmentVariables"] == {"HF_HOME": "/big", "TUTTI_API_KEY": "a b"}


@pytest.mark.parametrize("platform", ["darwin", "linux"])
def test_secrets_stay_out_of_arguments_output_and_readable_files(user, platform):
    user.on(platform)
    secrets = {"api-key": "key1", "admin-key": "key2", "join-token": TOKEN}
    secrets |= {"redis": "redis://:key3@r", "searxng": "http://me:key4@s"}
    flags = [f"--{name}={value}" for name, value in secrets.items()]
    agent = user.install(*flags, env={"HF_TOKEN": "key5"})
    files = [user.agent] if agent else list(user.units.iterdir())
    visible = (
        str(agent["ProgramArguments"]) if agent else (user.units / "tutti.service").read_text()
    )
    for secret in (*secrets.values(), "key5"):
        assert secret not in visible + user.output
        assert any(secret in file.read_text() for file in files)
    assert {stat.S_IMODE(file.stat().st_mode) for file in files} == {0o600}


@pytest.mark.parametrize(
    ("line", "cure"),
    [
        ("--join mini.local", "needs --join-token"),
        ("--model gpt-oss-2b", "the nearest card is gpt-oss-20b"),
        ("--memory lots", "such as 512M"),
        ("--engine mlx --gpu-layers 3", "needs --engine llamacpp"),
        ("--api-key 'two words'", "without spaces"),
        ("--cors *", "add --api-key"),
        ("--alias 'a=b\nExecStartPre=x'", "--alias holds a control character"),
        ("--home \udcff", "--home holds a control character or is not UTF-8"),
        ("--coordinator --slots 2", "--slots is for a node"),
        ("--label ../x", "letters, digits"),
        ("--admin-key ''", "--unset admin-key"),
        ("--unset api-kye", "the nearest is api-key"),
        ("--unset api-key --api-key k", "leave out it or --unset"),
        ("--model gpt-oss-20b --draft other=mtp", "--draft names 'other'"),
        ("--ask hello", "No such option"),
    ],
)
def test_flags_that_cannot_work_leave_the_old_service_as_it_was(user, line, cure):
    user.install("--slots", 2)
    before = user.agent.read_bytes()
    result = user.run("install", *shlex.split(line))
    assert result.exit_code and cure in result.output
    assert user.agent.read_bytes() == before


def test_a_folder_that_cannot_be_written_is_named(user):
    (user.home / "Library").touch()
    assert f"cannot write {user.agent}" in user.run("install").output


def test_now_starts_a_unit_and_uninstall_stops_only_that_one(user):
    user.on("linux")
    user.install()
    user.install("--label", "gpu", "--now")
    assert user.run("uninstall", "--label", "gpu").exit_code == 0
    assert user.calls == [
        "systemctl --user daemon-reload",
        "systemctl --user enable tutti-gpu.service",
        "systemctl --user restart tutti-gpu.service",
        "loginctl enable-linger",
        "systemctl --user disable --now tutti-gpu.service",
    ]
    assert {file.name for file in user.units.iterdir()} == {"tutti.service", "tutti.env"}
    assert "check --label" in user.run("uninstall", "--label", "gpu").output


def test_now_loads_an_agent_once_the_old_one_has_drained(user):
    user.provide("sleep", "")
    user.provide("launchctl", '[ "$1" != print ] || { [ ! -e gone ] && : > gone; }')
    user.install("--now")
    verbs = [call.split()[1] for call in user.calls if call.startswith("launchctl")]
    assert verbs == ["bootout", "print", "print", "bootstrap"]
    assert user.calls[-1] == f"launchctl bootstrap gui/{os.getuid()} {user.agent}"


def test_a_managers_failure_is_reported(user):
    user.on("linux")
    user.provide("systemctl", "echo Failed to connect to bus >&2; exit 1")
    started = user.run("install", "--now")
    assert started.exit_code == 1 and "Failed to connect to bus" in started.output
    (user.home / "bin" / "systemctl").unlink()
    removed = user.run("uninstall")
    assert removed.exit_code == 0 and "systemctl cannot be run" in removed.output
    assert not list(user.units.iterdir())


def test_a_coordinator_and_a_node_run_as_their_agents_say(user):
    port, grpc_port = free_port(), free_port()
    ports = ("--port", port, "--grpc-port", grpc_port)
    head = user.install("--coordinator", "--host", "0.0.0.0", "--advertise", "127.0.0.1", *ports)
    secrets = read_secrets(user.home / ".tutti")
    assert secrets.api_key in user.output
    (user.home / "my model.gguf").symlink_to(small_model())
    node = user.install(
        *("--engine", "llamacpp", "--threads", 1, "--model", "m=my model.gguf"),
        *("--join", f"127.0.0.1:{grpc_port}", "--join-token", secrets.join_token.encode()),
    )

    def run(agent):
        environment = agent["EnvironmentVariables"] | {"TUTTI_HOME": "", "PATH": os.defpath}
        return Process(*agent["ProgramArguments"], env=environment)

    key = {"x-api-key": secrets.api_key}
    http = httpx.Client(base_url=f"http://127.0.0.1:{port}", headers=key, timeout=TIMEOUT)
    with run(head) as coordinator, run(node) as runner, http:
        runner.wait_for(lambda: http.get("/ready").is_success)
        assert answer_from(SimpleNamespace(http=http)) == ANSWER
        assert secrets.api_key not in coordinator.output
        # Any other status would make the manager start it again.
        runner.popen.send_signal(signal.SIGTERM)
        assert runner.exit_status() == 0


SECRET_FLAGS = [
    "--api-key=key1:5",
    "--api-key=key2",
    '--admin-key=key3$`"\\',
    "--join-token",
    TOKEN,
]
SECRET_FLAGS += ["--redis=redis://:key4@r"]
SHELL = {"HF_TOKEN": "key5", "https_proxy": "http://me:key6@p", "HF_HOME": "/big"}
both_managers = pytest.mark.parametrize("platform", ["darwin", "linux"])


def installed():
    return command._manager("tutti").read()


def assert_no_secret(output):
    assert not re.search(r"key\d", output) and TOKEN not in output


@both_managers
def test_a_second_install_keeps_the_secrets_and_says_what_changed(user, platform):
    user.on(platform)
    user.install(*SECRET_FLAGS, "--home=data", "--slots=2", "--port=1", env=SHELL)
    before = installed()
    user.install("--port=2", "--context=512")
    after = installed()
    assert after.environment == before.environment
    assert after.command[1:] == ["--context=512", "--port=2", f"--home={user.home}/data"]
    said = [" ".join(line.split()) for line in user.output.splitlines()]
    assert {"Removed --slots 2", "Changed --port 2, from --port 1", "Added --context 512"} < {*said}
    (kept,) = [line for line in said if line.startswith("Kept")]
    assert all(name in kept for name in ("--api-key", "--admin-key", "--redis", "HF_TOKEN"))
    assert_no_secret(user.output + user.run("install", "--label=x", "--unset=home", "-h").output)


@both_managers
def test_secrets_are_replaced_or_unset_on_request(user, platform):
    user.on(platform)
    user.install(*SECRET_FLAGS, env=SHELL)
    user.install("--api-key=key7", "--unset", "ADMIN_KEY,hf-token", "--unset", "--redis")
    environment = installed().environment
    assert environment.keys() == {"TUTTI_API_KEY", "TUTTI_JOIN_TOKEN", "https_proxy", "HF_HOME"}
    assert environment["TUTTI_API_KEY"] == "key7"
    assert re.search(r"Removed +--admin-key \(hidden\)", user.output)
    assert_no_secret(user.output)
    user.install("--unset", "all")
    assert not installed().environment and "any program on this machine" in user.output


def test_kept_secrets_count_in_the_checks_and_stay_with_their_label(user):
    user.install("--label=a", "--api-key=key1", "--join-token", TOKEN)
    user.install("--cors=*", "--join=mini.local", "--label=a")
    assert "add --api-key" in user.run("install", "--cors=*").output


def test_a_damaged_service_is_replaced_only_on_request(user):
    user.install("--api-key=key1")
    user.agent.write_bytes(damaged := user.agent.read_bytes()[:-30])
    assert "--unset all" in user.run("install").output
    assert user.agent.read_bytes() == damaged
    assert user.install("--unset=all")["EnvironmentVariables"] == {}


def test_a_unit_of_the_first_release_is_read_with_what_a_person_added(user):
    user.on("linux")
    user.units.mkdir(parents=True)
    start = 'ExecStart=:"/opt/bin/runner" "--host=0.0.0.0" "--ignore-fit" --admin-key key1'
    (user.units / "tutti.service").write_text(f"[Service]\nType=exec\n{start}\n")
    (user.units / "tutti.env").write_text("TUTTI_API_KEY=\"key2 key3\"\r\n# mine\nOWN='key4'\n")
    shown = user.run("show").output
    assert "--host 0.0.0.0" in shown and "--api-key (hidden) (hidden)" in shown
    assert_no_secret(shown)
    user.install()
    expected = {"TUTTI_ADMIN_KEY": "key1", "TUTTI_API_KEY": "key2 key3", "OWN": "key4"}
    assert installed().environment == expected


@both_managers
def test_the_settings_file_is_named_and_never_copied(user, platform):
    user.on(platform)
    file = user.home / "team.toml"
    file.write_text('port = 1\nslots = 2\napi_key = "key1"')
    user.install("--settings=team.toml")
    user.install("--port=3")
    assert installed().command[1:] == ["--port=3", f"--settings={file}"]
    assert not installed().environment and "any program" not in user.output
    assert "port = 1, but the service's --port wins" in user.output
    assert "go under [node]" in user.run("install", "--coordinator").output
    file.write_text('slots = 4\napi_key = "key1"\nalias = "a=b"')
    shown = user.run("show").output
    assert all(line in shown for line in ("slots = 4", "api_key = (hidden)", "alias = a=b"))


def test_other_programs_models_keep_their_names_and_drafts_get_paths(user, monkeypatch):
    add_to_ollama(user.home / "o", "hf.co/me/c-GGUF/Q4_K_M", model=small_model().read_bytes())
    (user.home / "d.gguf").touch()
    user.install(env={"OLLAMA_MODELS": "o", "LMSTUDIO_HOME": "~/l"})
    agent = user.install("--engine=llamacpp", "--model=hf.co/me/c-GGUF:Q4_K_M", "--draft=d.gguf")
    folders = {"OLLAMA_MODELS": f"{user.home}/o", "LMSTUDIO_HOME": f"{user.home}/l"}
    assert agent["EnvironmentVariables"] == folders
    flags = flags_of(agent, monkeypatch)
    assert flags["models"] + flags["drafts"] == ("hf.co/me/c-GGUF:Q4_K_M", f"{user.home}/d.gguf")


@pytest.mark.parametrize(
    ("platform", "printed", "state"),
    [
        (
            "linux",
            r"MainPID=7\nActiveState=active\nSubState=running\nUnitFileState=enabled\n",
            "active (running), process 7, enabled",
        ),
        (
            "linux",
            r"MainPID=0\nExecMainStatus=2\nActiveState=failed\nSubState=failed\n",
            "failed (failed), last exit status 2, not enabled",
        ),
        ("linux", None, "unknown, since `systemctl"),
        ("darwin", r"\tstate = running\n\tpid = 7\n\t\tstate = active\n", "running, process 7"),
        (
            "darwin",
            r"\tstate = not running\n\tlast exit code = 2\n",
            "not running, last exit code 2",
        ),
        ("darwin", None, "not loaded"),
    ],
)
def test_status_asks_the_manager_and_hides_secrets(user, platform, printed, state):
    user.on(platform)
    assert "not installed" in user.run("status").output
    user.install(*SECRET_FLAGS, "--slots=2", env=SHELL)
    for name in ("systemctl", "launchctl"):
        user.provide(name, f"printf '{printed}'" if printed else "exit 1")
    result = user.run("status")
    assert result.exit_code == 0
    assert all(words in result.output for words in (state, "--slots 2", "HF_HOME /big", "Reload"))
    assert_no_secret(result.output)
