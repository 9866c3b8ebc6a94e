"""Replies through faults of nodes, transfers, cache files and Redis. Exits 1 if any differs.

Two coordinators, Redis and four nodes on both engines serve scripted models. Each reply's text,
calls, finish and usage must equal those of the same request before any fault.
It runs in network namespaces of its own, so it needs root or `unshare -r`.
"""

import asyncio
import itertools
import json
import random
import statistics
import threading
import time
from collections import Counter
from collections.abc import Callable

import click
import uvloop

from benchmarks.chaos_cluster import KEY, MODEL, NODES, ChaosCluster
from benchmarks.streaming import Connection, Streamed
from tests.scripted.check import request_for
from tests.support.models import CASES, LONG, scripted_model
from tests.support.processes import keep_to_loopback

_CASES = ("h-preamble-call", "h-multibyte", "h-schema-is-enforced", "h-stop-skips-reasoning")
_SCRIPTS = [case for case in CASES if case["id"] in _CASES] + LONG
_CLIENTS = 12
# Each prompt opens with one of the latest few documents, so it is cached on some nodes and not all.
_DOCUMENT = "Document 000000. " + "Nothing in it matters. " * 45
_DOCUMENTS, _REPLIES_A_DOCUMENT = 12, 10

Fault = Callable[[str], None]


def _bodies() -> list[bytes]:
    bodies = [request_for(script, MODEL, {}) for script in _SCRIPTS]
    bodies += [bodies[-1] | {"max_tokens": tokens} for tokens in range(40, 140, 10)]
    for body in bodies:
        body["messages"] = [{"role": "system", "content": _DOCUMENT}, body["messages"][-1]]
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    return [json.dumps(body | streamed).encode() for body in bodies]


def _summary(reply: Streamed) -> object:
    choices = [choice for chunk in reply.chunks() for choice in chunk["choices"]]
    calls = [call["function"] for each in choices for call in each["delta"].get("tool_calls", ())]
    finishes = [choice["finish_reason"] for choice in choices if choice["finish_reason"]]
    usage = reply.usage | {"prompt_tokens_details": None}  # what is cached may differ
    return reply.text("reasoning_content"), reply.text(), calls, finishes, usage


def _inject_faults(
    cluster: ChaosCluster, faults: list[Fault], enough: threading.Event
) -> Counter[str]:
    """Go through the faults until there are enough replies, and at least once."""
    done: Counter[str] = Counter()
    for lap in itertools.count():
        for place, fault in enumerate(faults):
            fault(NODES[(lap + place) % len(NODES)])
            done[fault.__name__] += 1
            time.sleep(0.5)
        if enough.is_set():
            break
    cluster.wait_for_all_nodes()
    return done


async def _run(cluster: ChaosCluster, faults: list[Fault], replies: int) -> bool:
    ports = [coordinator.port for coordinator in cluster.coordinators]
    first = await Connection.to(ports[0])
    wanted = {body: _summary(await first.post(body, KEY)) for body in _bodies()}
    bodies, tally, enough = itertools.cycle(wanted), Counter[str](), threading.Event()
    injecting = asyncio.create_task(asyncio.to_thread(_inject_faults, cluster, faults, enough))

    async def client(port: int) -> None:
        connection = await Connection.to(port)
        while not injecting.done():
            document = tally["replies"] // _REPLIES_A_DOCUMENT + random.randrange(_DOCUMENTS)
            body = next(bodies)
            reply = await connection.post(body.replace(b"000000.", b"%06d." % document, 1), KEY)
            tally["replies"] += 1
            tally["moved"] += b'"moved_to"' in reply.body
            if not reply.finished or _summary(reply) != wanted[body]:
                tally["altered" if reply.finished else "lost"] += 1
                print(f"status {reply.status}, ending in {bytes(reply.body[-400:])!r}")
                await asyncio.sleep(0.1)
            if tally["replies"] >= replies:
                enough.set()

    await asyncio.gather(*(client(ports[n % 2]) for n in range(_CLIENTS)))
    print("faults:", ", ".join(f"{count} {name}" for name, count in (await injecting).items()))
    for name, seconds in cluster.noticed.items():
        median, most = statistics.median(seconds), max(seconds)
        print(f"{name}: the worker was dropped after {median:.3f} s, at most {most:.3f} s")
    print(f"cache files damaged: {cluster.damaged_files}")
    for metric, label in (("cache_transfers", "outcome"), ("cache_source_tokens", "source")):
        counts = cluster.counts(metric, label).items()
        print(f"{metric.replace('_', ' ')}:", ", ".join(f"{count} {key}" for key, count in counts))
    print(", ".join(f"{tally[name]} {name}" for name in ("replies", "moved", "lost", "altered")))
    return not (tally["lost"] or tally["altered"])


@click.command(help=__doc__)
@click.option("--replies", default=2000, help="The fewest to send.")
@click.option("--partition/--no-partition", default=True, help="Without, any system will do.")
def main(replies: int, partition: bool) -> None:
    if not keep_to_loopback() and partition:
        raise click.ClickException("run this on Linux, as root or under `unshare -r`")
    with ChaosCluster(lambda engine: scripted_model("harmony", engine, _SCRIPTS), partition) as it:
        it.start()
        faults: list[Fault] = [it.drain, it.kill, it.cut_cache_files, it.freeze, it.kill_source]
        faults += [it.terminate, it.restart_redis]
        faults += [it.partition] if partition else []
        if not uvloop.run(_run(it, faults, replies)):
            raise SystemExit(1)


if __name__ == "__main__":
    main()
