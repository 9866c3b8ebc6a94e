"""`runner chat`: a conversation in the terminal."""

import re
from difflib import get_close_matches
from typing import Any
from urllib.parse import quote

import click

from coordinator.flags import option
from runner.cli.chat_input import is_typed, piped_text, read_messages, unfenced
from runner.cli.client import Client, chats, with_client
from runner.errors import RunnerError

# A model's text must not be able to command the terminal.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
# A path such as /etc/hosts is no command.
_COMMAND = re.compile(r"(/(?:[\w?][^\s/]*)?)(?:\s+(.*))?", re.DOTALL)
_COMMANDS = ("/help", "/model", "/system", "/new", "/bye")
_SYNONYMS = {"/?": "/help", "/clear": "/new", "/exit": "/bye", "/quit": "/bye"}
_HELP = '''\
/model [NAME]   List the models, or go on with another
/system [TEXT]  Show or set the instructions; `/system none` removes them
/new            Start over
/bye            Leave, as Ctrl-D does. Ctrl-C stops a reply
/help           Show this
"""             Begin and end a message of several lines. A paste needs none
//word          Send a message that begins with /word'''


@click.command()
@click.argument("prompt", required=False)
@option("--model", help="The served model.  [default: the first that is loaded]")
@option("--system", metavar="TEXT", help="Instructions for the model.")
@option("--effort", metavar="LEVEL", help="How hard to think: none, low, medium or high.")
@option(
    "--stdin/--no-stdin",
    default=None,
    help="Wait for all of the input and send it as one message, or leave it unread.",
)
@with_client
def chat(
    client: Client,
    prompt: str | None,
    model: str | None,
    system: str | None,
    effort: str | None,
    stdin: bool | None,
) -> None:
    """Chat with a running cluster, or ask it PROMPT and exit.

    Piped input is sent before PROMPT. The answer goes to stdout, and reasoning to stderr.
    """
    conversation = Conversation(client, model or default_model(client), system, effort)
    if prompt or stdin is not None:
        piped = "" if stdin is False else piped_text(wait=bool(stdin))
        if not (text := "\n\n".join(filter(None, [piped, prompt]))):
            raise click.UsageError("there is nothing to send: give a PROMPT")
        return conversation.ask(text)
    if is_typed():
        _remark(f"{conversation.model}. /help lists the commands, Ctrl-D leaves.")
    for text in read_messages():
        try:
            conversation.take(text)
        except EOFError:
            return
        except KeyboardInterrupt:
            _remark("\n[stopped]")
        except RunnerError as error:
            if not is_typed():
                raise
            click.secho(f"\n{_sanitize(str(error))}", fg="red", err=True)


class Conversation:
    def __init__(self, client: Client, model: str, system: str | None, effort: str | None) -> None:
        self.model = model
        self._client, self._system, self._effort = client, system, effort
        self._turns: list[dict[str, str]] = []

    def take(self, text: str) -> None:
        """A message or a command. Raises EOFError for /bye."""
        if text.startswith("//") and _COMMAND.fullmatch(text[1:]) and text[2:3].strip():
            return self.ask(text[1:])
        if not (match := _COMMAND.fullmatch(text)):
            return self.ask(text) if (text := unfenced(text)) else None
        name, argument = match[1].lower(), unfenced(match[2] or "")
        match _SYNONYMS.get(name, name):
            case "/system":
                self._set_system(argument)
            case _ if "\n" in text:  # a paste that happens to begin with a slash
                self.ask(text)
            case "/model":
                self._set_model(argument)
            case "/help":
                _remark(_HELP)
            case "/new" | "/bye" if argument:
                raise RunnerError(f"{name} takes nothing after it")
            case "/new":
                self._turns = []
            case "/bye":
                raise EOFError
            case _:
                close = get_close_matches(name, [*_COMMANDS, *_SYNONYMS], 1)
                hint = f"did you mean {close[0]}?" if close else "/help lists them."
                raise RunnerError(f"no command {name}: {hint} To send it, write /{match[1]}")

    def ask(self, text: str) -> None:
        opening = [_message("system", self._system)] if self._system else []
        asked = [*self._turns, _message("user", text)]
        options = {"model": self.model, "reasoning_effort": self._effort}
        self._turns = [*asked, print_reply(self._client, [*opening, *asked], **options)]

    def _set_system(self, text: str) -> None:
        if text:
            self._system = None if text.lower() == "none" else text
        _remark(f"Instructions: {self._system or 'none'}")

    def _set_model(self, name: str) -> None:
        if not name:
            for served in _chat_models(self._client):
                _remark(f"{'*' if served == self.model else ' '} {served}")
            return
        entry = self._client.get(f"/v1/models/{quote(name, safe='', errors='replace')}")
        if "id" not in entry or not chats(entry):
            raise RunnerError(f"{name} is not a chat model: /model lists them")
        self.model = entry["id"]
        _remark(f"Model: {self.model}")


def _message(role: str, text: str) -> dict[str, str]:
    """Arguments and typed lines can hold bytes that are not UTF-8."""
    return {"role": role, "content": text.encode(errors="replace").decode()}


def default_model(client: Client) -> str:
    """The server lists those that are loaded first."""
    if not (served := _chat_models(client)):
        raise RunnerError(f"{client.url} has no chat model yet: start a `runner` that joins it")
    return served[0]


def _chat_models(client: Client) -> list[str]:
    return [entry["id"] for entry in client.get("/v1/models")["data"] if chats(entry)]


def print_reply(client: Client, messages: list[dict[str, str]], **options: Any) -> dict[str, str]:
    """Stream a reply, with only its answer on stdout, and return it as a message."""
    content, thinking, cut = "", False, False
    body = {"messages": messages, "stream": True, **options}
    for chunk in client.stream("/v1/chat/completions", body):
        for choice in chunk["choices"]:
            delta = choice["delta"]
            if reasoning := delta.get("reasoning_content") or delta.get("reasoning"):
                _remark(reasoning, nl=False)
                thinking = True
            if text := delta.get("content"):
                if thinking:
                    click.echo("\n", err=True)
                click.echo(_sanitize(text), nl=False)
                content, thinking = content + text, False
            cut = choice.get("finish_reason") == "length"
    click.echo()
    if cut:
        _remark("[cut short]")
    return {"role": "assistant", "content": content}


def _remark(text: str, nl: bool = True) -> None:
    click.secho(_sanitize(text), dim=True, nl=nl, err=True)


def _sanitize(text: str) -> str:
    return _CONTROL_CHARACTERS.sub("\ufffd", text.replace("\r", ""))
