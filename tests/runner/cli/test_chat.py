import os
import pty
import select
import subprocess
import time

import click
import pytest
from click.testing import CliRunner

from runner.cli import chat_input
from runner.cli.chat import chat
from tests.support.fake_worker import ACCEPT, ScriptedWorker, finish, say
from tests.support.models import ANSWER
from tests.support.processes import BIN, TIMEOUT, Coordinator, free_port

NOTES = "  Zoë's notes\n\n/new\nend"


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


@pytest.fixture(scope="module")
def server():
    with Coordinator() as coordinator:
        yield coordinator


@pytest.fixture
def worker(server):
    with ScriptedWorker(server) as worker:
        worker.script = [ACCEPT, say(reasoning="Hm."), say(content="Hi."), finish("LENGTH")]
        yield worker


def sent(worker):
    return [[message.content for message in request.chat.messages] for request in worker.requests]


def command(server, worker, *arguments):
    return [BIN / "runner", "chat", "--url", server.url, "--model", worker.model, *arguments]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_piped_files_are_read_as_people_save_them(server, worker, encoding, newline):
    def saved(text):
        return text.replace("\n", newline).encode(encoding)

    result = run(server, "--model", worker.model, "Summarize", input=saved(NOTES + "\n"))
    assert (result.stdout, result.stderr.split()) == ("Hi.\n", ["Hm.", "[cut", "short]"])
    run(server, "--model", worker.model, "--stdin", input=saved(NOTES))
    run(server, "--model", worker.model, input=saved("Zoë\nb\n/new\nc"))
    assert sent(worker) == [
        [f"{NOTES}\n\nSummarize"],
        [NOTES],
        *(["Zoë"], ["Zoë", "Hi.", "b"], ["c"]),
    ]


@pytest.mark.parametrize("data", [b"caf\xe9 au lait", "notes".encode("utf-16-le"), b"\x89PNG\0"])
def test_input_that_is_not_text_is_refused(server, worker, data):
    result = run(server, "--model", worker.model, "Summarize", input=data)
    assert "save it as UTF-8" in str(result.exception) and not worker.requests


def test_a_silent_pipe_is_waited_for_only_on_request(server, worker, monkeypatch, capsys):
    monkeypatch.setattr(chat_input, "SILENCE_SECONDS", 0)
    reader, writer = os.pipe()
    with open(reader) as stdin, open(writer, "w") as producer:
        monkeypatch.setattr("sys.stdin", stdin)
        assert chat_input.piped_text(wait=False) == ""
        assert "--stdin waits" in capsys.readouterr().err
        producer.write("unread")
        producer.flush()
        subprocess.run(command(server, worker, "--no-stdin", "a"), stdin=stdin, check=True)
        producer.close()
        assert chat_input.piped_text(wait=True) == "unread"
    assert sent(worker) == [["a"]]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("/hlep", "did you mean /help?"),
        ("/Sytem be brief", "did you mean /system?"),
        ("/", "no command /"),
        ("/new chat", "takes nothing"),
        ("/model nope", "nope"),
    ],
)
def test_a_wrong_command_never_reaches_the_model(server, worker, line, words):
    result = run(server, "--model", worker.model, input=f"{line}\nHello\n")
    assert words in str(result.exception) and not worker.requests


def test_commands_change_the_model_and_the_instructions(server, worker):
    with ScriptedWorker(server, name="owner/other:3b") as other:
        lines = ["/etc/hosts?", '/system """', "Be", 'brief."""', "/model", "//tmp"]
        lines += ["/MODEL Owner/other:3b", "/system none", "// code", "/bye", "unsent"]
        result = run(server, "--model", worker.model, input="\n".join(lines))
    assert result.exit_code == 0 and f"* {worker.model}" in result.stderr
    assert sent(worker) == [["/etc/hosts?"], ["Be\nbrief.", "/etc/hosts?", "Hi.", "/tmp"]]
    assert sent(other) == [["/etc/hosts?", "Hi.", "/tmp", "Hi.", "// code"]]


def test_typing_and_pasting_in_a_terminal(server, worker):
    ours, theirs = pty.openpty()

    def enter(keys, until="\n> "):
        os.write(ours, keys.encode())
        seen, deadline = b"", time.monotonic() + TIMEOUT
        while until.encode() not in seen.replace(b"\x1b[?2004h", b"").replace(b"\r", b""):
            assert select.select([ours], [], [], max(deadline - time.monotonic(), 0))[0], seen
            seen += os.read(ours, 4096)
        return seen.decode()

    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    process = subprocess.Popen(
        command(server, worker), env=os.environ | {"TERM": "xterm"}, **streams
    )
    try:
        enter("")
        assert "/system [TEXT]" in enter("/help\r")
        assert "did you mean /model?" in enter("/modle\r")
        enter("\x1b[200~/new\r\tmarked\r\x1b[201~paste\r")
        enter("plain\r\r  paste\r")
        enter('"""one\r', until=". ")
        enter("\r", until=". ")
        enter('  two"""\r')
        os.write(ours, b"\x04")
        assert process.wait(TIMEOUT) == 0
    finally:
        process.kill()
        os.close(ours)
        os.close(theirs)
    asked = [messages[-1] for messages in sent(worker)]
    assert asked == ["/new\n\tmarked\npaste", "plain\n\n  paste", "one\n\n  two"]
