"""A node's processes: when they start, restart and end."""

import signal

import psutil
import pytest

from tests.support.models import ANSWER, answer_from, small_model
from tests.support.processes import Coordinator, Node, Runner, free_port, wait_for


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(
    ("stop", "status"),
    [
        pytest.param(lambda runner: runner.signal_all(signal.SIGINT), 0, id="ctrl-c"),
        pytest.param(lambda runner: runner.popen.terminate(), 0, id="sigterm"),
        pytest.param(lambda runner: runner.popen.kill(), -signal.SIGKILL, id="sigkill"),
    ],
)
def test_no_child_outlives_the_supervisor(stop, status):
    with Runner("llamacpp", {"m": small_model()}) as runner:
        family = psutil.Process(runner.popen.pid).children(recursive=True)
        assert runner.workers()[0] in family
        stop(runner)
        assert runner.exit_status() == status
        wait_for(lambda: all(map(has_ended, family)), "every child to end", 20)
        assert "Traceback" not in runner.output
        assert "fork_posix" not in runner.output  # gRPC's fork handlers can abort a new worker


def test_a_dead_or_hung_worker_is_restarted_with_back_off():
    with Runner("llamacpp", {"m": small_model()}, "--stall-timeout", 1) as runner:
        runner.workers()[0].kill()
        runner.wait_for_output("its worker was killed")
        assert "restarting in 0.5 s" in runner.output
        assert answer_from(runner) == ANSWER

        runner.workers()[0].suspend()
        runner.wait_for_output("made no progress")
        assert "restarting in 1 s" in runner.output
        assert answer_from(runner) == ANSWER
        assert len(runner.workers()) == 1


def test_a_node_waits_for_its_coordinator_and_rejoins_after_a_restart():
    port = free_port()
    with Node("early", "llamacpp", {"m": small_model()}, f"127.0.0.1:{port}") as node:
        node.wait_for_output("waiting for a coordinator")
        for _ in range(2):
            with Coordinator(grpc_port=port) as coordinator:
                coordinator.wait_for_node(node, "m")
                assert answer_from(coordinator) == ANSWER


def test_a_lone_runner_takes_other_nodes():
    with (
        Runner("llamacpp", {"m": small_model()}) as runner,
        Node("guest", "llamacpp", {"other": small_model()}, runner.address) as node,
    ):
        runner.wait_for_node(node, "other")
        assert answer_from(runner, "other") == answer_from(runner, "m") == ANSWER
