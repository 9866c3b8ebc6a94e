import click
from click.testing import CliRunner

from runner.cli.chat import chat
from tests.support.models import ANSWER
from tests.support.processes import free_port


def run(runner, *arguments, **options):
    return CliRunner().invoke(chat, ["--url", runner.url, *arguments], **options)


def test_reasoning_is_dimmed_and_the_answer_is_not(scripted):
    result = run(scripted(), "--model", "harmony", "Hello", color=True)
    thought, answer = result.output.split("\n\n")
    assert thought.startswith("\x1b[2m")
    assert click.unstyle(thought) == "Unscripted thought."
    assert answer == f"{ANSWER}\n"


def test_a_conversation_answers_each_line(scripted):
    result = run(scripted(), "--model", "harmony", input="One\n\n/new\nTwo\nThree\n")
    assert (result.exit_code, result.output.count(ANSWER)) == (0, 3)


def test_an_unknown_model_lists_the_known_ones(scripted):
    assert "harmony" in str(run(scripted(), "--model", "nope", "Hello").exception)


def test_a_missing_server_is_explained():
    result = CliRunner().invoke(chat, ["--url", f"127.0.0.1:{free_port()}", "Hello"])
    assert "start `runner`" in str(result.exception)
