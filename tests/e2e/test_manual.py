"""The README's commands, run as they are written but for ports and the large model."""

import os
import re
import shlex
import shutil
import subprocess

import pytest

from tests.support.models import ANSWER, ROOT, small_model
from tests.support.processes import BIN, TIMEOUT, Process, free_port

README = (ROOT / "README.md").read_text()
RUN, CURL, TEST = re.findall(r"```sh\n(.*)\n```", README)
HOST, JOIN, CHAT = re.findall(r"(?m)^\w+\$ (.*)", README)
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def make(command, *arguments, **settings):
    """In the environment that runs the tests, which is already set up."""
    program, *words = shlex.split(command)
    done = ("--old-file=.venv/.installed", "--old-file=.venv/.developing", f"BIN={BIN}")
    settings |= {"MAKEFLAGS": "", "ARGS": ""}  # those of the `make` that runs this test
    return Process(shutil.which(program), "-C", ROOT, *done, *words, *arguments, env=settings)


def ports():
    return {"TUTTI_PORT": str(free_port()), "TUTTI_GRPC_PORT": str(free_port())}


def test_the_first_command_answers_and_goes_on_serving():
    # Bare `runner` would choose a larger model, where one is on disk.
    settings = ports() | {"TUTTI_MODEL": "SmolLM2-135M-Instruct"}
    with make(RUN, **settings) as running:
        running.wait_for_output("Still serving")
        assert "Paris" in running.output
        curl = shlex.split(CURL.replace("8000", settings["TUTTI_PORT"]))
        assert b'"chat.completion"' in subprocess.check_output(curl, timeout=TIMEOUT)


def test_the_second_command_runs_the_tests_and_is_what_ci_runs():
    with make(TEST, "JOBS=1", "ARGS=tests/proto/test_joining.py") as testing:
        assert testing.exit_status() == 0
        assert " passed" in testing.output
    assert TEST in (ROOT / ".ci" / "run").read_text().splitlines()


def test_three_commands_make_a_cluster_of_both_engines():
    def on(engine, command, **settings):
        words = shlex.split(command.replace("gpt-oss-20b", f"'gpt-oss-20b={small_model(engine)}'"))
        return Process(*words, env={"TUTTI_ENGINE": engine, **settings})

    settings = ports()
    with on("mlx", HOST, **settings) as mini:
        mini.wait_for_output("Try ")
        printed = re.search(r"--join \S+ --join-token \S+", mini.output)[0]
        with on("llamacpp", re.sub(r"--join \S+ --join-token TOKEN", printed, JOIN)) as box:
            mini.wait_for(lambda: mini.output.count("worker joined") >= 2, box.output)
            url = f"http://127.0.0.1:{settings['TUTTI_PORT']}"
            there = os.environ | {"TUTTI_HOME": str(mini.home), "TUTTI_URL": url}
            program, *words = shlex.split(CHAT)
            said = subprocess.check_output([BIN / program, *words], input=b"Hello\n", env=there)
    assert ANSWER in said.decode()


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_is_listed_and_its_links_lead_somewhere(page):
    assert page.name == "README.md" or f"(docs/{page.name})" in README
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", page.read_text()):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link
