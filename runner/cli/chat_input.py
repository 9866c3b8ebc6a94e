"""What `runner chat` reads: piped text, and messages that are typed or pasted."""

import io
import select
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

import click
import webencodings

from runner.errors import RunnerError

FENCE = '"""'
SILENCE_SECONDS = 5
_PASTE_SECONDS = 0.02  # lines that follow each other faster than this were not typed
_MAX_CHARACTERS = 32 << 20  # no request can be larger
_NOT_TEXT = "the input is not UTF-8 text: save it as UTF-8, or extract its text first"


def is_typed() -> bool:
    return bool(sys.stdin) and sys.stdin.isatty()


def piped_text(wait: bool) -> str:
    """All of stdin, or nothing if it is a terminal or stays silent, unless `wait`."""
    if not wait and is_typed():
        return ""
    if not wait and not _has_input(SILENCE_SECONDS):
        # A slow command and a pipe that a script left open look the same. Only a person can tell.
        if not sys.stderr.isatty():
            cure = "--stdin waits for it, and --no-stdin does not look"
            click.echo(f"Note: no input in {SILENCE_SECONDS} s, so none is sent. {cure}.", err=True)
            return ""
        click.secho("Waiting for the piped input. --no-stdin asks without it.", dim=True, err=True)
    text = io.StringIO()
    for piece in _decoded():
        text.write(piece)
        _check_size(text.tell())
    return _trimmed(text.getvalue())


def read_messages() -> Iterator[str]:
    """Each line, paste or fenced block, until the input ends. Fences are left on."""
    read = _Terminal().read if is_typed() else partial(_next_line, _piped_lines())
    while True:
        try:
            text = read("\n> ")
        except (EOFError, KeyboardInterrupt):
            return
        try:
            text = _with_rest_of_block(text, read)
        except KeyboardInterrupt:
            click.secho("\n[dropped]", dim=True, err=True)
            continue
        if text := _trimmed(text) if "\n" in text else text.strip():
            yield text


def unfenced(text: str) -> str:
    if not text.lstrip().startswith(FENCE):
        return text
    inner = text.strip().removeprefix(FENCE)
    return _trimmed(inner.removesuffix(FENCE)) if inner.endswith(FENCE) else text


def _with_rest_of_block(text: str, read: Callable[[str], str]) -> str:
    before, fence, after = text.partition(FENCE)
    if not fence or FENCE in after or before.strip().lower() not in ("", "/system"):
        return text
    lines = [text]
    try:
        while not (line := read(". ")).rstrip().endswith(FENCE):
            lines.append(line)
    except EOFError:
        line = FENCE
    return "\n".join([*lines, line])


class _Terminal:
    def __init__(self) -> None:
        self._ended = False
        with suppress(ImportError):
            import readline  # gives `input` editing and history

            readline.parse_and_bind("set enable-bracketed-paste on")

    def read(self, prompt: str) -> str:
        """A line, with the rest of its paste where the terminal or libedit does not mark pastes."""
        if self._ended:
            raise EOFError
        lines = [self._line(prompt)]
        is_text = prompt.endswith("> ") and not lines[0].lstrip().startswith(("/", FENCE))
        try:
            while is_text and _has_input(_PASTE_SECONDS):
                lines.append(self._line(". "))
        except EOFError:
            self._ended = True
        return "\n".join(lines)

    def _line(self, prompt: str) -> str:
        if sys.stdout.isatty():
            return input(prompt)
        click.echo(prompt, nl=False, err=True)
        return input()


def _has_input(seconds: float) -> bool:
    try:
        return bool(select.select([sys.stdin], [], [], seconds)[0])
    except (OSError, TypeError):  # closed, or not a file: reading will not block
        return True


def _decoded() -> Iterator[str]:
    """Stdin as it arrives: UTF-8, or what a BOM states, with any line ends."""
    if not sys.stdin:
        return
    chunks = iter(partial(sys.stdin.buffer.read1, 1 << 16), b"")  # type: ignore[union-attr]
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    try:
        for piece in webencodings.iter_decode(chunks, "utf-8", "strict")[0]:
            if "\0" in piece:
                raise RunnerError(_NOT_TEXT)
            yield newlines.decode(piece)
    except UnicodeDecodeError:
        raise RunnerError(_NOT_TEXT) from None
    except OSError as error:
        raise RunnerError(f"cannot read the input ({error.strerror}): add --no-stdin") from None


def _piped_lines() -> Iterator[str]:
    rest = ""
    for piece in _decoded():
        *lines, rest = (rest + piece).split("\n")
        _check_size(len(rest))
        yield from lines
    yield rest


def _next_line(lines: Iterator[str], _prompt: str) -> str:
    if (line := next(lines, None)) is None:
        raise EOFError
    return line


def _check_size(characters: int) -> None:
    if characters > _MAX_CHARACTERS:
        raise RunnerError(f"the input is over {_MAX_CHARACTERS >> 20} MiB: send a part of it")


def _trimmed(text: str) -> str:
    """Keeps the first line's indent, which code needs."""
    return text.rstrip().lstrip("\n")
