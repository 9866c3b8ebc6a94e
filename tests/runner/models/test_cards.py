import codecs
import re
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from runner.engines.interface import EngineSettings
from runner.errors import RunnerError
from runner.models.card_reader import read_card
from runner.models.catalog import BUILT_IN, Catalog
from runner.models.metadata import ModelMetadata
from runner.models.resolve import profile_of, within_card
from runner.models.spec import parse_spec
from runner.models.template.named import NAMED_TEMPLATES
from tests.support.models import ENGINES, ROOT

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
        ("extends = 'gpt-oss-20'", ["`extends`", "nearest is 'gpt-oss-20b'"]),
        ("system_prompt = 'Hi'", ["`system_prompt`", "`system`"]),
        ("slots = 2", ["`slots`", "`engine.slots`"]),
        ("[engine]\ngpu-layers = 2", ["`engine.gpu_layers`"]),
        ("[engine]\nslots = 0", ["`engine.slots`", ">= 1"]),
        ("[engine]\ncache_memory = '12'", ["`engine.cache_memory`", "512M or 12G"]),
        ("stop = ['']", ["`stop[0]`"]),
        ("template = 'chat.jinja'", ["`template`", "chatml", "`template_file`"]),
        ("template = '{{ .Prompt }}'", ["`template`", "line 1", "Go templates"]),
        ("template_file = 'none.jinja'", ["`template_file`", "No such file"]),
        ("template = 'chatml'\ntemplate_file = 'a'", ["not both"]),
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


def written(folder, text, name="ours"):
    (path := folder / f"{name}.toml").write_text(text)
    return read_card(path)


def test_a_card_that_extends_another_states_only_what_differs(tmp_path):
    base = Catalog.load().named("Qwen3-8B")
    card = written(tmp_path, "extends = 'qwen3-8b'\ncontext = 99\n[sampling]\ntop_k = 5")
    sampling = replace(base.sampling, top_k=5)
    assert card == replace(
        base, name="ours", extends="qwen3-8b", rank=0, context=99, sampling=sampling
    )


@pytest.mark.parametrize("base", Catalog.load().cards, ids=lambda card: card.name)
def test_a_card_may_extend_the_one_that_it_replaces(tmp_path, base):
    card = written(tmp_path, f"extends = '{base.name}'", base.name)
    assert card == replace(base, extends=base.name)


def test_other_weights_do_not_inherit_the_memory_figure(tmp_path):
    card = written(tmp_path, "extends = 'Qwen3-8B'\nweights.llamacpp = './ours.gguf'")
    assert (card.memory_gb, card.weights.llamacpp) == (None, f"{tmp_path}/ours.gguf")
    assert card.weights.mlx == "mlx-community/Qwen3-8B-4bit"


def test_a_repo_keeps_its_own_card_when_another_extends_that(tmp_path):
    written(tmp_path, "extends = 'Qwen3-8B'\nsystem = 'Talk like a pirate.'")
    spec = parse_spec("Qwen/Qwen3-8B-GGUF", Catalog.load(tmp_path), "llamacpp")
    assert (spec.name, spec.card.system) == ("Qwen3-8B", None)


def test_a_card_that_extends_another_applies_to_any_source_under_its_name(tmp_path):
    written(tmp_path, "extends = 'Qwen3-8B'")
    spec = parse_spec("ours=me/tuned", Catalog.load(tmp_path), "llamacpp")
    assert (spec.card.name, str(spec.source)) == ("ours", "me/tuned")


def test_the_manuals_cards_open(tmp_path):
    examples = re.findall(r"(?s)```toml\n(.*?)```", (ROOT / "docs" / "cards.md").read_text())
    first, extending, engine = (written(tmp_path, text) for text in examples)
    assert (first.context, extending.runtime.parser, engine.engine.slots) == (32768, "harmony", 2)


def test_a_system_prompt_stop_strings_and_a_token_limit_reach_the_profile(tmp_path):
    card = written(tmp_path, "system = 'Be brief.'\nstop = ['END']\nmax_tokens = 7")
    profile = profile_of(ModelMetadata(), card)
    assert (profile.system, profile.stop, profile.max_tokens) == ("Be brief.", ("END",), 7)
    assert profile.origins["system"] == "card ours"


TURNS = "{% for m in messages %}\n<u>{{ m.content }}<end>{% endfor %}"


@pytest.mark.parametrize(
    ("line", "template"),
    [
        (f"template = '''{TURNS}'''", TURNS),
        ("template_file = 'turns.jinja'", TURNS),
        ("template = 'ChatML'", NAMED_TEMPLATES["chatml"]),
    ],
)
def test_a_cards_template_replaces_the_models_and_the_harmony_renderer(tmp_path, line, template):
    (tmp_path / "turns.jinja").write_bytes(TURNS.replace("\n", "\r\n").encode("utf-16"))
    card = written(tmp_path, f"extends = 'gpt-oss-20b'\n{line}")
    profile = profile_of(ModelMetadata(template="{{ old }}", tool_template="{{ old }}"), card)
    assert (profile.template, profile.tool_template, profile.renderer) == (template, "", "template")
    assert profile.origins["template"] == "card ours"


def test_a_cards_engine_settings_fill_in_what_flags_leave_open(tmp_path):
    stated = """[engine]
        slots = 2
        batch_size = 64
        threads = 3
        cache_memory = "1G"
        speculate = false
        gpu_layers = 20
        cpu_moe = "all"
        flash_attention = "off"
    """
    files = SimpleNamespace(card=written(tmp_path, stated), metadata=ModelMetadata())
    expected = {"slots": 2, "batch_size": 64, "threads": 3, "cache_bytes": 2**30, "cpu_moe": -1}
    expected |= {"speculate": False, "gpu_layers": 20, "flash_attention": False}
    assert within_card(EngineSettings(), files) == EngineSettings(**expected)
    flags = {"slots": 8, "gpu_layers": 0, "flash_attention": True}
    assert within_card(EngineSettings(**flags), files) == EngineSettings(**expected | flags)


def test_a_draft_is_a_source_for_each_engine_or_one_for_both(tmp_path):
    draft = written(tmp_path, "[draft]\nmlx = 'a/b'\nllamacpp = './head.gguf'").draft
    assert (draft.mlx, draft.llamacpp) == ("a/b", f"{tmp_path}/head.gguf")
    draft = written(tmp_path, "draft = 'MTP'").draft
    assert (draft.mlx, draft.llamacpp) == ("mtp", "mtp")
