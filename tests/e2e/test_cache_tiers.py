"""A prompt outlasting its worker, through `runner` and HTTP."""

import os
import random
import re
import shutil
import signal
from functools import partial

import pytest
from click.testing import CliRunner

from runner.cli.cache import cache
from runner.scheduler.tiers.disk import cache_files
from tests.support.models import SMOLLM, chat_body
from tests.support.processes import Runner, wait_for
from tests.support.random_pairs import random_pair

NOTES = "".join(random.Random(0).choices("abcdefg ", k=1000))


def ask(runner, text=NOTES):
    """The reply, and the share of the prompt that was cached."""
    body = chat_body("m", text, max_tokens=8, temperature=0)
    reply = runner.http.post("/v1/chat/completions", json=body).raise_for_status().json()
    usage = reply["usage"]
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    return reply["choices"][0]["message"], cached / usage["prompt_tokens"]


def saved(home):
    return cache_files(home / "kv-cache")


def terminate(runner):
    runner.popen.send_signal(signal.SIGTERM)
    assert runner.exit_status() == 0


def test_a_real_model_keeps_a_prompt_through_sigterm_and_a_restart(tmp_path):
    text = " ".join(f"Locker {n} holds {n * 7 % 31} coats." for n in range(30)) + " And locker 4?"
    with Runner("llamacpp", {"m": SMOLLM}, "--home", tmp_path) as runner:
        cold, cached = ask(runner, text)
        terminate(runner)
    with Runner("llamacpp", {"m": SMOLLM}, "--home", tmp_path, "--context", 1024) as runner:
        assert cached == 0
        assert ask(runner, text) == (cold, pytest.approx(1, abs=0.01))
        assert re.search(r'source="disk"\S* [1-9]', runner.http.get("/metrics").text)


def test_a_sliding_window_outlasts_an_unload_and_a_cut_file_costs_a_prefill(engine_name):
    with Runner(engine_name, {"m": random_pair(engine_name, "gpt-oss")}) as runner:
        [node] = runner.nodes()
        cold, _ = ask(runner)
        unload = partial(runner.http.post, f"/api/nodes/{node}/unload", json={"model": "m"})
        unload().raise_for_status()
        assert ask(runner) == (cold, pytest.approx(1, abs=0.1))
        unload().raise_for_status()
        os.truncate(saved(runner.home)[-1].path, 1000)
        assert ask(runner) == (cold, 0)


def test_an_idle_prompt_reaches_the_disk_and_can_be_cleared_while_serving():
    with Runner("llamacpp", {"m": random_pair("llamacpp")}) as runner:
        cold, _ = ask(runner)
        wait_for(lambda: len(saved(runner.home)) >= len(NOTES) // 128, "the prompt's files")
        cleared = CliRunner().invoke(cache, ["clear", "--home", str(runner.home)])
        assert cleared.output.startswith("Removed ")
        assert ask(runner)[0] == cold
        terminate(runner)
        assert CliRunner().invoke(cache, ["clear", "--home", str(runner.home)]).exit_code == 0
        assert saved(runner.home) == []


def test_with_the_disk_off_nothing_is_written():
    with Runner("llamacpp", {"m": random_pair("llamacpp")}, "--cache-disk", 0) as runner:
        ask(runner)
        terminate(runner)
        assert not (runner.home / "kv-cache").exists()


def test_weights_that_were_replaced_do_not_get_the_old_state(tmp_path):
    weights, flags = tmp_path / "m.gguf", ("--home", tmp_path / "home")
    for seed in (0, 1):
        shutil.copy2(random_pair("llamacpp", seed=seed), weights)
        with Runner("llamacpp", {"m": weights}, *flags) as runner:
            assert ask(runner)[1] == 0
            terminate(runner)
        assert len({file.path.parent for file in saved(tmp_path / "home")}) == seed + 1
