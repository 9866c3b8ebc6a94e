"""Units as systemd itself reads them. `systemd-analyze verify` starts nothing."""

import glob
import os
import re
import shlex
import signal
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runner.cli.service.manager import ServiceDefinition
from runner.cli.service.systemd import Systemd

ODD = [
    "a b",
    "100%",
    "%h",
    "$HOME",
    "${HOME}",
    '"',
    "'",
    "\\",
    "\\n",
    "end\\",
    ";",
    "# x",
    "`x`",
    "Zoë",
]
TEXTS = st.lists(
    st.sampled_from(ODD) | st.text(st.characters(min_codepoint=32, max_codepoint=126))
).map("".join)


def manager_in(folder):
    with pytest.MonkeyPatch.context() as changes:
        changes.setenv("XDG_CONFIG_HOME", str(folder))
        return Systemd("tutti")


def render(folder, definition):
    manager = manager_in(folder)
    manager.prepare()
    for path, content in manager.render(definition).items():
        path.write_bytes(content)
    return manager.files


def as_systemd_reads(unit, runtime):
    environment = os.environ | {"SYSTEMD_LOG_LEVEL": "debug", "XDG_RUNTIME_DIR": str(runtime)}
    # By a plain path, since systemd-analyze splits its argument at colons.
    plain = runtime / unit.name
    plain.write_bytes(unit.read_bytes())
    verify = ["systemd-analyze", "--user", "--man=no", "--generators=no", "verify", plain]
    done = subprocess.run(verify, env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and not re.search(r"tutti\.service:\d+", done.stderr), done.stderr
    commands = re.findall(r"(Exec\w+):\s+Command Line: (.*)", done.stdout)
    return dict(re.findall(r"(?m)^\s+([\w ]+): (.*)$", done.stdout) + commands)


@pytest.mark.linux
@pytest.mark.parametrize("name", ["plain", "my 100% $dir [1]*", 'Zoë\'s "dir" \\'])
def test_systemd_reads_back_odd_paths_and_flags(tmp_path, name):
    program = tmp_path / name / "runner"
    program.parent.mkdir()
    program.write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    program.chmod(0o755)
    unit, variables = render(program.parent, ServiceDefinition([str(program), *ODD], {}, 255))
    assert manager_in(program.parent).read().command == [str(program), *ODD]
    read = as_systemd_reads(unit, tmp_path)
    # systemd prints a command line as a shell would take it.
    printed = subprocess.check_output(read["ExecStart"], shell=True, text=True)
    assert printed.splitlines() == ODD
    pattern = re.sub(r"\\(.)", lambda match: glob.escape(match[1]), read["EnvironmentFile"])
    assert glob.glob(pattern) == [str(variables)]
    assert (read["KillMode"], read["TimeoutStopSec"]) == ("mixed", "4min 15s")
    assert "\nExecStart=:" in unit.read_text()
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as service:
        subprocess.check_call(read["ExecReload"], shell=True, env={"MAINPID": str(service.pid)})
    assert service.returncode == -signal.SIGHUP


@settings(max_examples=20)
@given(value=TEXTS)
def test_a_variable_survives_its_quotes(tmp_path, value):
    """Within double quotes, systemd.exec(5) gives an environment file the rules of sh."""
    _, variables = render(tmp_path, ServiceDefinition(["/bin/true"], {"A": value, "B": "next"}, 1))
    assert manager_in(tmp_path).read().environment == {"A": value, "B": "next"}
    script = f'. {shlex.quote(str(variables))}; printf "%s|%s" "$A" "$B"'
    assert subprocess.check_output(script, shell=True, text=True) == f"{value}|next"
