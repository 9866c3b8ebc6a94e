"""What to tell someone who mistypes a command, or types Ollama's or llama-server's words."""

from collections.abc import Collection, Iterable
from difflib import get_close_matches

_CARD = "write a card, and serve it with `runner --cards FOLDER --model NAME`"
_COMMANDS = {
    "run": "`runner --model MODEL` serves a model, and `runner chat` talks to it",
    "list ls": "`runner models` lists the models",
    "ps": "`runner status` shows what is loaded",
    "serve start server": "`runner` alone starts the server",
    "stop": "`runner unload MODEL` unloads a model",
    "remove delete": "`runner rm MODEL` removes a model",
    "download": "`runner pull MODEL` downloads a model",
    "create cp": _CARD,
    "launch": "`runner config` sets up a client",
    "restart": "`runner reload` applies changed cards, aliases and keys",
    "help": "`runner --help` lists the commands and flags",
    "version": "`runner --version` prints the version",
}
_FLAGS = {
    "-m -hf -hfr --hf-repo": "--model",
    "-a": "--model NAME=SOURCE",
    "-c --ctx-size": "--context",
    "-ngl --n-gpu-layers": "--gpu-layers",
    "-np --parallel": "--slots",
    "-t": "--threads",
    "-b -ub --ubatch-size": "--batch-size",
    "-fa --flash-attn": "--flash-attention",
    "-md --model-draft -hfd --hf-repo-draft": "--draft",
    "-cmoe -ncmoe --n-cpu-moe": "--cpu-moe",
    "--rpc": "--shards",
    "--sleep-idle-seconds": "--idle-timeout",
    "--ssl-cert-file": "--tls-cert",
    "--ssl-key-file": "--tls-key",
    "--config": "--settings",
    "-mm --mmproj": "a card's `weights.projector`",
    "--chat-template": "a card's `template`",
    "--chat-template-file": "a card's `template_file`",
    "-n --predict --n-predict": "a card's `max_tokens`",
    "--temp --top-k --top-p --min-p --repeat-penalty": "a card's `[sampling]`",
    "--jinja --embedding --embeddings --reranking --metrics -cb": "no flag: leave it out",
}


def command_hint(word: str, commands: Collection[str]) -> str:
    others = {name: hint for names, hint in _COMMANDS.items() for name in names.split()}
    for close in get_close_matches(word.lower(), [*commands, *others], 1):
        return others.get(close) or f"did you mean `runner {close}`?"
    return others["help"]


def flag_hint(arguments: Iterable[str]) -> str | None:
    """About the first argument that is another program's flag."""
    others = {name: ours for names, ours in _FLAGS.items() for name in names.split()}
    for flag in (argument.partition("=")[0] for argument in arguments):
        if flag in others:
            return f"No such option {flag!r}: for that, Tutti has {others[flag]}"
    return None
