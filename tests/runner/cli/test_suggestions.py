import re

import pytest
from click.testing import CliRunner

from runner.cli import suggestions
from runner.cli.main import main


@pytest.mark.parametrize(
    ("typed", "named"),
    [
        ("run llama3.2", "`runner chat`"),
        ("list", "`runner models`"),
        ("ls", "`runner models`"),
        ("ps", "`runner status`"),
        ("serve", "`runner` alone"),
        ("stop m", "`runner unload MODEL`"),
        ("create m -f Modelfile", "write a card"),
        ("stauts", "`runner status`"),
        ("Models", "`runner models`"),
        ("lsit", "`runner models`"),
        ("xyzzy", "`runner --help`"),
        ("-m model.gguf", "--model"),
        ("--model m -ngl 99", "--gpu-layers"),
        ("-hf owner/repo", "--model"),
        ("--ctx-size=4096", "--context"),
        ("--contxt 4096", "--context"),
    ],
)
def test_a_wrong_command_or_flag_names_ours(typed, named):
    result = CliRunner().invoke(main, typed.split())
    assert result.exit_code == 2
    assert named in result.output.splitlines()[-1]


def test_hints_name_only_commands_and_flags_that_exist():
    hints = " ".join([*suggestions._COMMANDS.values(), *suggestions._FLAGS.values()])
    flags = {flag for option in main.params for flag in option.opts} | {"--help"}
    assert set(re.findall(r"--[\w-]+", hints)) <= flags
    assert set(re.findall(r"`runner (\w+)", hints)) <= set(main.list_commands(None))
