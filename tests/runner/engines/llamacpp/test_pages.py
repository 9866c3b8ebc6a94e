import ctypes

import gguf
import pytest

from runner.engines.llamacpp import engine, pages
from tests.support.engines import checked_job, run, text
from tests.support.random_gguf import random_gguf


@pytest.fixture
def advised(monkeypatch):
    """A copy of each range that was given huge pages."""
    copies, make_huge = [], pages.make_huge

    def noted(address, size):
        make_huge(address, size)
        copies.append(ctypes.string_at(address, size))

    monkeypatch.setattr(pages, "has_huge_pages", lambda: True)
    monkeypatch.setattr(pages, "make_huge", noted)
    return copies


@pytest.mark.linux
def test_huge_pages_are_asked_for_where_the_weights_are(load, cold, advised):
    run(load("llama"), job := checked_job(text(1, 20), 5))
    cold("llama").check(job)
    for tensor in gguf.GGUFReader(random_gguf("llama")).tensors:
        assert any(tensor.data.tobytes() in copy for copy in advised), tensor.name


def test_weights_that_nearly_fill_the_memory_stay_mapped(load, advised, monkeypatch):
    size = random_gguf("llama").stat().st_size
    monkeypatch.setattr(engine, "host_memory", lambda: (size, size))
    load("llama")
    assert advised == []
