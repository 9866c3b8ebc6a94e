"""The flags that shape a node."""

import re
from typing import Any

import click

from coordinator.flags import Command, option
from runner.cli.catalog import cards_option, engine_option
from runner.engines import choose_engines
from runner.engines.interface import EngineSettings
from runner.models.sizes import size_in_bytes
from runner.node.messages import CacheSettings
from tutti_proto.joining import JoinToken, join_address, split_address

CACHE_FOLDER = "kv-cache"  # in --home
_COUNT = click.IntRange(1)
_DURATION = re.compile(r"(\d{1,9}(?:\.\d+)?) *([smh]?)")


def parse_size(_: click.Context, __: click.Parameter, text: str | None) -> int | None:
    try:
        return None if text is None else size_in_bytes(text)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


def parse_size_or_zero(
    context: click.Context, option: click.Parameter, text: str | None
) -> int | None:
    return 0 if text and text.strip() == "0" else parse_size(context, option, text)


def _addresses(_: click.Context, __: click.Parameter, text: str | None) -> tuple[str, ...]:
    try:
        return tuple(join_address(*split_address(p)) for p in (text or "").split(",") if p.strip())
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


def _token(_: click.Context, __: click.Parameter, text: str | None) -> JoinToken | None:
    try:
        return JoinToken.parse(text) if text else None
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


def _name(_: click.Context, __: click.Parameter, text: str | None) -> str | None:
    if text is not None and not re.fullmatch(r"\w[\w .'’@:-]{0,63}", text):
        raise click.BadParameter("use up to 64 letters, digits, spaces, dots and dashes")
    return text


def _layers(_: click.Context, __: click.Parameter, text: str | None) -> int | None:
    if text is not None and text != "all" and not text.isdecimal():
        raise click.BadParameter("write a number of layers, or `all`")
    return None if text is None else -1 if text == "all" else int(text)


def _duration(_: click.Context, __: click.Parameter, text: str) -> float | None:
    if (text := text.strip().lower()) in ("never", "-1"):
        return None
    if not (match := _DURATION.fullmatch(text)) or not float(match[1]):
        raise click.BadParameter("write a time above 0, such as 300, 90s, 5m or 2h, or `never`")
    return float(match[1]) * {"m": 60, "h": 3600}.get(match[2], 1)


# fmt: off
_OPTIONS = [
    engine_option,
    option("--model", "models", multiple=True, metavar="[NAME=]SOURCE",
           help="A card, a Hugging Face repo, a folder or a GGUF. May be repeated."),
    option("--draft", "drafts", multiple=True, metavar="[NAME=]SOURCE",
           help="A draft model or head for the model NAME, or `mtp` for its own. May be repeated."),
    cards_option,
    option("--idle-timeout", metavar="TIME", default="never", callback=_duration,
           help="Unload a model that has been idle for this long, such as 300 or 5m."),
    option("--join", metavar="ADDRESS[,ADDRESS]", callback=_addresses,
           help="Work for these coordinators instead of hosting one."),
    option("--join-token", metavar="TOKEN", callback=_token,
           help="Needed to join a coordinator that is not on loopback."),
    option("--name", callback=_name, help="The node's name.  [default: HOSTNAME-ENGINE]"),
    option("--probe-port", type=click.IntRange(1, 65535),
           help="Answer /health and /ready for this node, on --host."),
    option("--slots", type=_COUNT, help="Requests that each model decodes at once."),
    option("--context", type=_COUNT, help="The most tokens in one request."),
    option("--batch-size", type=click.IntRange(1, 65536),
           help="The most prompt tokens in one step.  [default: by the measured cost]"),
    option("--threads", type=_COUNT,
           help="Compute threads for each model.  [default: the cores, divided among busy models]"),
    option("--memory", metavar="SIZE", callback=parse_size,
           help="What loaded models may need in all, such as 24G."),
    option("--cache-memory", metavar="SIZE", callback=parse_size,
           help="The bound on each model's KV cache."),
    option("--cache-ram", metavar="SIZE", callback=parse_size_or_zero,
           help="RAM for each model's saved prompts; 0 is none.  [default: 1/32 of the RAM]"),
    option("--cache-disk", metavar="SIZE", default="20G", callback=parse_size_or_zero,
           help="Disk for all models' saved prompts, in --home; 0 is none."),
    option("--role", type=click.Choice(["both", "prefill", "decode"]), default="both",
           help="prefill reads long prompts for other nodes; decode reads none for them."),
    option("--transfer-kl", type=click.FloatRange(0), default=CacheSettings.transfer_kl,
           help="The most that another node's cache may change this one's next tokens, in nats."),
    option("--ignore-fit", is_flag=True, help="Load a model that seems too large."),
    option("--speculate/--no-speculate", default=True, help="Guess tokens: by lookup and --draft."),
    option("--gpu-layers", type=click.IntRange(0),
           help="llama.cpp: layers on the GPU.  [default: as many as fit]"),
    option("--cpu-moe", metavar="[LAYERS]", is_flag=False, flag_value="all", callback=_layers,
           help="llama.cpp: keep the experts of this many layers, or all, on the CPU."),
    option("--flash-attention", type=click.Choice(["auto", "on", "off"]), default="auto",
           help="llama.cpp: whether to use flash attention."),
    option("--shards", metavar="ADDRESS[,ADDRESS]", callback=_addresses,
           help="Split the model with these `runner shard` processes; for MLX, add --engine mlx."),
    option("--wired-memory", metavar="SIZE", callback=parse_size_or_zero,
           help="MLX on a Mac: what each model may keep from being paged out; 0 is none."),
    option("--keep-awake/--no-keep-awake", default=True,
           help="Keep a Mac from idle sleep while it has work."),
    option("--ask", metavar="TEXT", help="Once serving, ask this and print the reply."),
]
# fmt: on


def node_options(command: Command) -> Command:
    for add in reversed(_OPTIONS):
        command = add(command)
    return command


def engines_from(flags: dict[str, Any]) -> tuple[str, ...]:
    """`--shards`, or a flag that only llama.cpp has, makes `auto` choose that."""
    given = [name for name in ("gpu_layers", "cpu_moe", "shards") if flags[name] not in (None, ())]
    if flags["engine"] == "mlx" and given and given[0] != "shards":
        raise click.UsageError(f"--{given[0].replace('_', '-')} needs --engine llamacpp")
    if flags["shards"] and len(flags["models"]) != 1:
        raise click.UsageError("--shards needs exactly one --model, the one to split")
    return choose_engines("llamacpp" if given and flags["engine"] == "auto" else flags["engine"])


def cache_settings_from(flags: dict[str, Any]) -> CacheSettings:
    folder = flags["home"].absolute() / CACHE_FOLDER
    transfers = flags["cache_transfer"] != "never"
    if flags["role"] == "prefill" and not transfers:
        raise click.UsageError("--role prefill needs transfers: leave out --cache-transfer never")
    if flags["role"] == "prefill" and flags["cache_ram"] == flags["cache_disk"] == 0:
        raise click.UsageError("--role prefill needs --cache-ram or --cache-disk above 0")
    tiers = (flags["cache_ram"], flags["cache_disk"], folder)
    return CacheSettings(*tiers, transfers, flags["role"], flags["transfer_kl"])


def engine_settings_from(flags: dict[str, Any]) -> EngineSettings:
    return EngineSettings(
        slots=flags["slots"],
        context=flags["context"],
        batch_size=flags["batch_size"],
        threads=flags["threads"],
        wired_bytes=flags["wired_memory"],
        cache_bytes=flags["cache_memory"],
        speculate=flags["speculate"],
        gpu_layers=flags["gpu_layers"],
        cpu_moe=flags["cpu_moe"],
        flash_attention={"on": True, "off": False}.get(flags["flash_attention"]),
        shards=flags["shards"],
    )
