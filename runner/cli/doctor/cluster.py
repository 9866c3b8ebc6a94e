"""What the coordinator knows to be wrong."""

from collections.abc import Iterator
from importlib.metadata import version
from typing import Any

from runner.cli.doctor.finding import Finding


def check_cluster(url: str, cluster: Any) -> Iterator[Finding]:
    names = ", ".join(node["name"] for node in cluster["nodes"])
    if names:
        yield Finding("ok", "coordinator", f"{url} answers, with the nodes {names}")
    else:
        cure = "`runner keys` on its machine prints the line that adds one"
        yield Finding("FAIL", "coordinator", f"{url} answers, but no node has joined: {cure}")
    if cluster["coordinator"]["store"] == "redis-down":
        problem = "the coordinator cannot write to Redis: start it, or correct --redis"
        yield Finding("FAIL", "redis", problem)
    for refusal in cluster["refusals"]:
        node = refusal["node"] or "a node"
        yield Finding("warn", node, f"was refused at {refusal['address']}: {refusal['reason']}")
    for node in cluster["nodes"]:
        yield from _check_node(node)


def _check_node(node: Any) -> Iterator[Finding]:
    name, ours = node["name"], version("tutti-runner")
    if node["version"] not in ("", ours):
        problem = f"runs Tutti {node['version']} and this machine {ours}: upgrade the older"
        yield Finding("warn", name, problem)
    if node["draining"]:
        yield Finding("warn", name, "is drained: `runner drain --undo` lets it take requests again")
    for offer in node["offers"] + node["catalog"]:
        if offer["error"]:
            yield Finding("FAIL", f"{offer['model']} on {name}", offer["error"])
    for worker in node["workers"]:
        if worker["state"] == "stalled":
            problem = "its engine has stopped making steps: see the node's log, and restart it"
            yield Finding("FAIL", f"{worker['model']} on {name}", problem)
