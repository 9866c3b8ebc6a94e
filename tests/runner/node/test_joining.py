"""Joining a coordinator that is not on loopback."""

import re

import pytest

from tests.support.models import ANSWER, answer_from, small_model
from tests.support.processes import Coordinator, Node
from tutti_proto.joining import JoinToken

KEY = "the-test-key"


@pytest.fixture(scope="module")
def coordinator():
    with Coordinator("--host", "0.0.0.0", "--api-key", KEY, key=KEY) as running:
        running.token = JoinToken.parse(re.search(r"--join-token (\S+)", running.output)[1])
        yield running


def node_for(address, token=None):
    flags = ("--join-token", token.encode()) if token else ()
    return Node("box", "llamacpp", {"m": small_model()}, address, *flags)


def refusal_of(node):
    assert node.exit_status() == 1
    assert "Traceback" not in node.output
    return node.output.splitlines()[-1]


def test_the_printed_token_joins_and_reaches_no_log_or_worker(coordinator):
    secret = coordinator.token.secret
    environment = {"TUTTI_JOIN_TOKEN": coordinator.token.encode()}
    with Node(
        "box", "llamacpp", {"m": small_model()}, coordinator.address, env=environment
    ) as node:
        coordinator.wait_for_node(node, "m")
        assert answer_from(coordinator) == ANSWER
        (worker,) = node.workers()
        assert secret not in f"{worker.cmdline()} {worker.environ()} {node.output}"
    assert coordinator.output.count(secret) == 1
    assert KEY not in coordinator.output
    assert "Hello" not in coordinator.output


def test_a_wrong_secret_is_refused_at_both_ends(coordinator):
    with node_for(coordinator.address, JoinToken("x" * 32, coordinator.token.pin)) as node:
        assert "secret" in refusal_of(node)
    coordinator.wait_for(lambda: re.search("refused.*secret", coordinator.output))


def test_a_wrong_certificate_is_refused_at_both_ends(coordinator):
    with node_for(coordinator.address, JoinToken(coordinator.token.secret, "x" * 43)) as node:
        assert "certificate is not the one" in refusal_of(node)
    coordinator.wait_for(lambda: re.search("refused.*certificate", coordinator.output))


def test_a_missing_token_is_explained(coordinator):
    with node_for(coordinator.address) as node:
        assert "needs a --join-token" in refusal_of(node)


def test_the_secret_is_never_sent_in_the_clear(coordinator):
    with Coordinator() as plain, node_for(plain.address, coordinator.token) as node:
        assert "does not speak TLS" in refusal_of(node)


def test_the_http_port_is_told_from_the_grpc_port():
    with Coordinator() as plain, node_for(f"127.0.0.1:{plain.port}") as node:
        node.wait_for_output("give its --grpc-port")
