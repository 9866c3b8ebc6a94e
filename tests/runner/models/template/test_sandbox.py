from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from contextlib import closing
from datetime import datetime

import psutil
import pytest

from runner.models.template.chat_template import ChatTemplate
from runner.models.template.probe import TemplateProbe
from runner.models.template.sandbox import Sandbox
from tutti_proto.ipc import JobError, LimitExceeded

ENDLESS = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
GREEDY = (
    "{% set kept = [] %}{% for a in range(400) %}{{ kept.append('x' * (2**20 + a)) }}{% endfor %}"
)


@pytest.fixture
def sandbox():
    sandbox = Sandbox(seconds=1, memory=100 * 2**20)
    yield sandbox
    sandbox.close()


def test_it_has_what_hugging_face_gives_templates(sandbox):
    source = (
        "  {% for n in [1, 2] %}\n{% generation %}{{ v | tojson }}{% endgeneration %}{% break %}"
        "{% endfor %} {{ strftime_now('%Y') }} {{ v.values() | map('upper') | tojson }}"
    )
    text = sandbox.render(source, {"v": {"b": "<é>", "a": "x"}}, datetime(2031, 6, 1).timestamp())
    assert text == '{"b": "<é>", "a": "x"} 2031 ["<É>", "X"]'


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("{{ ''.__class__.__mro__ }}", "unsafe"),
        ("{{ namespace().__class__.__name__ }}", "unsafe"),
        ("{{ {'a': 1}.__class__.__mro__ }}", "unsafe"),
        ("{% include 'other.jinja' %}", "no loader"),
        ("{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", "recursion"),
        ("{{ 'x' * 3000000 }}", "too much text"),
    ],
)
def test_a_template_is_kept_within_bounds(sandbox, source, reason):
    with pytest.raises(JobError, match=reason):
        sandbox.render(source, {}, max_length=2**20)


@pytest.mark.parametrize(
    ("source", "seconds", "reason"), [(ENDLESS, 1, "seconds"), (GREEDY + ENDLESS, 60, "memory")]
)
def test_a_runaway_template_is_stopped_and_the_next_one_runs(source, seconds, reason):
    with closing(Sandbox(seconds=seconds, memory=100 * 2**20)) as sandbox:
        with pytest.raises(LimitExceeded, match=reason):
            sandbox.render(source, {})
        assert sandbox.render("{{ 1 + 1 }}", {}) == "2"


def test_probing_gives_up_at_the_first_exceeded_limit(monkeypatch):
    trials = []

    def render(*inputs):
        trials.append(inputs)
        raise LimitExceeded("it ran for too long")

    monkeypatch.setattr(ChatTemplate, "render", render)
    assert TemplateProbe(ChatTemplate(ENDLESS, {})).capabilities.tools and len(trials) == 1


def test_its_process_has_no_secret_and_is_replaced_when_lost(sandbox, monkeypatch):
    monkeypatch.setenv("TUTTI_API_KEY", "secret")
    before = set(psutil.Process().children())
    sandbox.render("", {})
    [process] = set(psutil.Process().children()) - before
    assert "TUTTI_API_KEY" not in process.environ()
    process.kill()
    assert sandbox.render("again", {}) == "again"


def test_threads_get_their_own_answers(sandbox):
    with ThreadPoolExecutor(8) as pool:
        texts = list(pool.map(lambda n: sandbox.render("{{ n }}", {"n": n}), range(100)))
    assert texts == [str(n) for n in range(100)]


def test_a_slow_render_holds_up_no_other():
    sandbox, before = Sandbox(), set(psutil.Process().children())
    sandbox.render("", {})
    [process] = set(psutil.Process().children()) - before
    process.suspend()
    with ThreadPoolExecutor(2) as pool:
        renders = [pool.submit(sandbox.render, "{{ 1 + 1 }}", {}) for _ in range(2)]
        done, waiting = wait(renders, timeout=60, return_when=FIRST_COMPLETED)
        process.resume()
    sandbox.close()
    assert len(done) == len(waiting) == 1 and [r.result() for r in renders] == ["2", "2"]


@pytest.mark.parametrize(
    "search", ["{% if not ns.found %}FIND{% endif %}", "{% if ns.found %}{% else %}FIND{% endif %}"]
)
def test_a_search_without_break_ends_when_its_flag_is_set(sandbox, search):
    search = search.replace("FIND", "{% set ns.found = b %}")
    source = (
        "{% for a in range(500) %}{% set ns = namespace(found=0) %}"
        "{% for b in range(99999) %}" + search + "{% endfor %}{{ ns.found }}{% endfor %}"
    )
    assert sandbox.render(source, {}) == "1" * 500


@pytest.mark.parametrize(
    ("body", "text"),
    [
        ("{% if not m.hide %}{{ m.n }}{% endif %}", "2"),
        ("{% if not loop.first %}{{ m.n }}{% endif %}", "2"),
        ("{% if not ns.on %}{% else %}{{ m.n }}{% endif %}", "12"),
        ("{% if not ns.on %}{% elif m.hide %}{% else %}{{ m.n }}{% endif %}", "2"),
    ],
)
def test_other_loops_run_to_their_end(sandbox, body, text):
    source = "{% set ns = namespace(on=true) %}{% for m in all %}" + body + "{% endfor %}"
    assert sandbox.render(source, {"all": [{"n": 1, "hide": True}, {"n": 2}]}) == text
