import codecs

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runner.errors import RunnerError
from runner.models.card_reader import read_card
from runner.models.catalog import BUILT_IN, Catalog
from runner.models.spec import parse_spec
from tests.support.models import ENGINES

GPT_OSS = (BUILT_IN / "gpt-oss-20b.toml").read_text()


def test_every_built_in_card_has_weights_for_both_engines_and_sampling():
    catalog = Catalog.load()
    assert not catalog.problems
    assert len(catalog.cards) == len(list(BUILT_IN.iterdir()))
    for card in catalog.cards:
        assert (card.memory_gb or card.parameters) and card.context and card.sampling.temperature
        assert all(parse_spec(card.name, catalog, engine).source.is_repo for engine in ENGINES)


@pytest.mark.parametrize(
    "save",
    [
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode().rstrip(),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    ],
    ids=["bom", "crlf", "cr", "notepad", "powershell"],
)
def test_a_card_reads_the_same_however_it_was_saved(tmp_path, save):
    (path := tmp_path / "gpt-oss-20b.toml").write_bytes(save(GPT_OSS))
    assert read_card(path) == Catalog.load().named("gpt-oss-20b")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("contxt = 1", ["`contxt`", "`context`"]),
        ("[samplng]\ntop_k = 1", ["`samplng`", "`sampling`"]),
        ("[sampling]\ntemprature = 1", ["`sampling.temprature`", "`sampling.temperature`"]),
        ("[reasoning]\ndefault-effort = 'low'", ["`reasoning.default_effort`"]),
        ("temperature = 1", ["`temperature`", "`sampling.temperature`"]),
        ("[weights]\ncontext = 1", ["`weights.context`", "`context`"]),
        ("[weights]\n'llama.cpp' = 'a/b'", ["`weights.llama.cpp`", "`weights.llamacpp`"]),
        ("context = 'big'", ["`context`", "`int`", "`str`"]),
        ("context = true", ["`context`", "`bool`"]),
        ("context = 0", ["`context`", ">= 1"]),
        ("memory_gb = nan", ["`memory_gb`"]),
        ("weights = 'a/b'", ["`weights`", "`table`"]),
        ("[sampling]\ntop_p = 95", ["`sampling.top_p`", "<= 1"]),
        ("[reasoning]\ntoggleable = 'no'", ["`reasoning.toggleable`", "`bool`"]),
        ("[reasoning]\nefforts = ['low', 3]", ["`reasoning.efforts[1]`"]),
        ("[reasoning]\nefforts = ['hihg']", ["`reasoning.efforts`", "nearest is 'high'"]),
        ("[reasoning]\nefforts = ['low']\ndefault_effort = 'high'", ["`reasoning.default_effort`"]),
        ("[tooling]\nformat = 'qwenxml'", ["`tooling.format`", "nearest is 'qwen-xml'"]),
        ("[tooling]\nbuiltin_tools = ['websearch']", ["nearest is 'web_search'"]),
        ("pooling = 'means'", ["`pooling`", "nearest is 'mean'"]),
        ("version = 2\nnew_key = 1", ["`version` is 2", "version 1"]),
        ("version = '1'", ["`version`", "`int`"]),
        ("name = 'a=b'", ["`name`"]),
        ("context = ", ["not valid TOML"]),
        ("description = 'caf\udce9'", ["UTF-8"]),
    ],
)
def test_a_bad_card_is_named_with_its_key_and_the_others_load(tmp_path, text, words):
    (tmp_path / "bad.toml").write_bytes(text.encode(errors="surrogateescape"))
    (tmp_path / "good.toml").write_text("[weights]\nmlx = 'a/b'")
    catalog = Catalog.load(tmp_path)
    (problem,) = catalog.problems
    assert problem.startswith(f"{tmp_path / 'bad.toml'}: ") and "\n" not in problem
    assert all(word in problem for word in words), problem
    assert catalog.named("good") and catalog.named("gpt-oss-20b") and not catalog.named("bad")


@settings(max_examples=50)
@given(st.integers(0, len(GPT_OSS)), st.integers(0, 12), st.text("[]=.\"'\n 01e-x\0", max_size=4))
def test_no_typo_gives_a_traceback(tmp_path, at, lost, typed):
    (tmp_path / "card.toml").write_text(GPT_OSS[:at] + typed + GPT_OSS[at + lost :])
    catalog = Catalog.load(tmp_path)
    assert bool(catalog.named("card")) != bool(catalog.problems)


def test_a_users_card_replaces_the_built_in_one(tmp_path):
    (tmp_path / "mine.toml").write_text("name = 'GPT-OSS-20b'\ncontext = 99")
    assert Catalog.load(tmp_path).named("gpt-oss-20b").context == 99


def test_a_card_without_weights_serves_any_source_under_its_name(tmp_path):
    (tmp_path / "mine.toml").write_text("context = 99")
    catalog = Catalog.load(tmp_path)
    assert parse_spec("mine=me/thing", catalog, "mlx").card.context == 99
    with pytest.raises(RunnerError, match="--model mine=SOURCE"):
        parse_spec("mine", catalog, "mlx")


def test_a_broken_card_is_not_quietly_served_by_another(tmp_path):
    (tmp_path / "mine.toml").write_text("contxt = 99")
    with pytest.raises(RunnerError, match=r"mine\.toml: unknown key `contxt`"):
        parse_spec("mine", Catalog.load(tmp_path), "mlx")


def test_two_cards_with_one_name_are_reported(tmp_path):
    for name in ("a.toml", "b.toml"):
        (tmp_path / name).write_text("name = 'same'")
    (tmp_path / "._a.toml").write_bytes(b"\0\5\x16\7")
    (problem,) = Catalog.load(tmp_path).problems
    assert "b.toml" in problem and "'same'" in problem


def test_relative_weights_start_at_the_card_even_before_they_exist(tmp_path):
    (tmp_path / "card.toml").write_text("[weights]\nmlx = './w/x'\nllamacpp = 'w/x.gguf'")
    weights = read_card(tmp_path / "card.toml").weights
    assert (weights.mlx, weights.llamacpp) == (f"{tmp_path}/w/x", f"{tmp_path}/w/x.gguf")


def test_a_missing_cards_folder_is_an_error(tmp_path):
    with pytest.raises(RunnerError, match=r"cannot read the cards folder .*nowhere"):
        Catalog.load(tmp_path / "nowhere")
