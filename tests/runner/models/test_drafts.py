"""From `--draft` and a card's `[draft]` to the files that a worker gets."""

import pytest

from runner.engines.machine import Device
from runner.errors import RunnerError
from runner.models.catalog import Catalog
from runner.models.files import fetch, local_files
from runner.models.fit import check_fit, memory_need
from runner.models.spec import catalog_specs, parse_spec, with_drafts
from tests.support.models import small_model


def drafted(specs, *texts):
    return with_drafts(specs, [str(text) for text in texts], Catalog.load())


def test_a_draft_is_converted_and_counts_in_the_fit(spec, folder):
    plain = spec(small_model())
    (model,) = drafted([plain], folder)
    assert local_files(model) is None
    files = fetch(model)
    assert files.draft.suffix == ".gguf" and local_files(model) == files
    assert memory_need(model) > memory_need(plain) + files.draft.stat().st_size
    check_fit(plain, device := Device("CPU", memory_need(plain), 0))
    with pytest.raises(RunnerError, match="with its draft model"):
        check_fit(model, device)


def test_the_flag_names_its_model_and_wins_over_the_card(spec, tmp_path):
    path = small_model()
    (tmp_path / "a.toml").write_text(f"weights.llamacpp = '{path}'\ndraft.llamacpp = '{path}'")
    (tmp_path / "b.toml").write_text("weights.llamacpp = 'x/y'\ndraft.llamacpp = 'mtp'")
    catalog = Catalog.load(tmp_path)
    a, b = (parse_spec(name, catalog, "llamacpp") for name in "ab")
    assert (fetch(a).draft, b.draft) == (path, "mtp")
    assert {a, b} <= set(catalog_specs(catalog, "llamacpp"))
    assert [each.draft for each in drafted([a, b], "A=MTP", "b=none")] == ["mtp", None]
    assert fetch(drafted([a], "mtp")[0]).draft == "mtp"
    for texts, words in (
        (["mtp"], "write --draft NAME=mtp"),
        (["c=mtp"], "the models are a, b"),
        (["a=mtp", "a=none"], "two drafts"),
        (["a=./gone.gguf"], "the draft of a: ./gone.gguf: no such file"),
    ):
        with pytest.raises(RunnerError, match=words):
            drafted([a, b], *texts)


def test_a_damaged_draft_is_refused(spec, tmp_path, gguf_bytes):
    (draft := tmp_path / "draft.gguf").write_bytes(gguf_bytes[:-100])
    with pytest.raises(RunnerError, match=r"the draft of harmony: .* is cut short"):
        fetch(drafted([spec(small_model())], draft)[0])


@pytest.mark.parametrize(
    ("source", "file"),
    [("me/big", "mtp-big-F16.gguf"), ("me/heads", "eagle3-big.gguf"), ("me/small", "small.gguf")],
)
def test_a_repo_gives_its_head_or_its_model(spec, hub, gguf_bytes, source, file):
    for repo, names in {
        "me/big": ["big.gguf", "mtp-big-F16.gguf"],
        "me/heads": ["eagle3-big.gguf"],
        "me/small": ["small.gguf", "mtp-small.gguf", "mmproj-small.gguf"],
    }.items():
        hub.repos[repo] = {name: gguf_bytes + name.encode() for name in names}
    assert fetch(drafted([spec("me/big")], source)[0]).draft.name == file
    assert hub.downloaded == {"big.gguf", file}
