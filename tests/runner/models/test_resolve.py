from dataclasses import replace

import msgspec
import pytest

from runner.engines.interface import EngineSettings
from runner.models.card import Card
from runner.models.catalog import Catalog
from runner.models.files import ModelFiles, fetch
from runner.models.metadata import ModelMetadata, read_metadata
from runner.models.resolve import profile_of, resolve_profile, within_card
from runner.models.template import chat_template
from runner.models.template.sandbox import Sandbox
from tests.support.models import ENGINES, SMOLLM, scripted_model

TURNS = "{% for m in messages %}<u>{{ m.content }}<end>{% endfor %}"


def metadata_of(format_name):
    return read_metadata(scripted_model(format_name, "llamacpp"))


def card(**table):
    return msgspec.convert({"name": "mine", **table}, Card)


def thinking(profile):
    return profile.toggleable, profile.efforts, profile.default_effort


@pytest.mark.parametrize(
    ("name", "reasoning", "calls", "control"),
    [
        ("harmony", "harmony", "harmony", (False, ("low", "medium", "high"), "medium")),
        ("think", "think", "hermes", (True, (), "medium")),
        ("think-opened", "think", "hermes", (False, (), "medium")),
        ("gemma", "gemma", "gemma", (True, (), "none")),
    ],
)
def test_a_model_without_a_card_resolves_alike_on_both_engines(name, reasoning, calls, control):
    one, other = (resolve_profile(ModelFiles("x", scripted_model(name, e))) for e in ENGINES)
    for profile in (one, other):
        assert (profile.reasoning_format, profile.call_format) == (reasoning, calls)
        assert thinking(profile) == control
        assert profile.renderer == ("harmony" if name == "harmony" else "template")
    assert set(one.stop_markers) == set(other.stop_markers)


def test_a_name_decides_nothing(spec):
    files = fetch(spec(f"gpt-oss-20b={scripted_model('think', 'llamacpp')}"))
    assert resolve_profile(files) == profile_of(metadata_of("think"))


def test_a_generic_model_gets_no_parser(spec):
    files = fetch(spec(SMOLLM, "mlx"))
    profile = resolve_profile(files)
    assert (profile.reasoning_format, profile.call_format) == (None, None)
    assert profile.stop_markers == ("<|im_end|>",)
    info = files.describe(profile)
    assert (info.context, info.reasons, info.calls_tools) == (8192, False, False)
    assert (info.architecture, info.quantization, info.size_bytes) == ("llama", "BF16", 269060552)


def test_each_layer_overrides_the_one_below_and_is_named():
    metadata = replace(metadata_of("harmony"), sampling={"temperature": 0.5, "top_k": 7})
    mine = card(sampling={"temperature": 0}, reasoning={"default_effort": "high", "budget": 9})
    profile = profile_of(metadata, mine)
    assert profile.sampling == {"temperature": 0, "top_k": 7}
    assert (profile.default_effort, profile.thinking_budget) == ("high", 9)
    assert profile.origins.items() >= {
        ("context", "model files"),
        ("sampling.top_k", "model files"),
        ("reasoning_format", "template"),
        ("efforts", "harmony family"),
        ("sampling.temperature", "card mine"),
        ("default_effort", "card mine"),
    }


def test_the_vocabulary_alone_shows_harmony():
    profile = profile_of(replace(metadata_of("harmony"), template=""))
    assert (profile.renderer, profile.origins["reasoning_format"]) == ("harmony", "vocabulary")


def test_harmonys_end_is_no_stop_even_if_the_metadata_says_so():
    profile = profile_of(replace(metadata_of("harmony"), stops=frozenset({"<|end|>"})))
    assert set(profile.stop_markers) == {"<|return|>", "<|call|>", "<|endoftext|>"}


def test_a_card_can_switch_a_family_off():
    profile = profile_of(metadata_of("harmony"), card(runtime={"parser": "none"}))
    assert (profile.reasoning_format, profile.call_format) == (None, None)
    assert (profile.renderer, profile.builtin_tools) == ("template", ())
    assert thinking(profile) == (False, (), "none")


def test_a_card_can_name_what_was_not_detected():
    mine = card(
        reasoning={"format": "think", "efforts": ["high", "low"]}, stop_markers=["<u>", "?"]
    )
    profile = profile_of(ModelMetadata(template=TURNS, markers=frozenset({"<u>"})), mine)
    assert (profile.reasoning_format, profile.efforts) == ("think", ("low", "high"))
    assert profile.default_effort == "high"
    assert profile.stop_markers == ("<u>",)


@pytest.mark.parametrize("name", ["gpt-oss-20b", "gpt-oss-120b"])
def test_the_gpt_oss_cards(name):
    profile = profile_of(ModelMetadata(), Catalog.load().named(name))
    assert {profile.reasoning_format, profile.call_format, profile.renderer} == {"harmony"}
    assert thinking(profile) == (False, ("low", "medium", "high"), "medium")
    assert profile.builtin_tools == ("web_search", "open_url", "extract_page")


@pytest.mark.parametrize(
    ("stated", "flag", "in_profile", "for_engine"),
    [(512, None, 512, 512), (512, 999, 512, 999), (10**6, None, 32768, None)],
)
def test_a_card_can_only_shorten_the_context(stated, flag, in_profile, for_engine):
    files = ModelFiles("x", scripted_model("think", "mlx"), card(context=stated))
    assert resolve_profile(files).context == in_profile
    assert within_card(EngineSettings(context=flag), files).context == for_engine


@pytest.mark.parametrize(
    ("ending", "control"),
    [
        ("<think>", (False, (), "medium")),
        ("<think>{{ strftime_now('%f') }}", (False, (), "medium")),
        ("{# enable_thinking #}<think>", (False, (), "medium")),
        ("{{ '<think>' if thinking else '</think>' }}", (True, (), "none")),
        ("{{ '<think>' if enable_thinking | default(true) }}", (True, (), "medium")),
        ("<think>{% if not enable_thinking %}</think>{% endif %}", (True, (), "medium")),
        ("{{ reasoning_effort or 'low' }}<think>", (False, ("low", "medium", "high"), "low")),
        ("{{ 'Go' if reasoning_effort == 'max' }}<think>", (False, ("medium", "max"), "medium")),
        ("<think>{{ raise_exception('no') }}", (False, (), "medium")),
        ("<think>{% if", (False, (), "medium")),
    ],
)
def test_a_template_shows_how_thinking_is_controlled(ending, control):
    assert thinking(profile_of(ModelMetadata(template=TURNS + ending))) == control


@pytest.mark.parametrize(
    ("turn", "stops"),
    [
        ("{{ m.content }}<end>", ("<eos>", "<end>")),
        ("{{ m.content }}<end><eos>", ("<eos>",)),
        ("{{ m.reasoning }}<end>{{ m.content }}<end>", ("<eos>",)),
    ],
)
def test_a_turns_end_stops_a_model_whose_metadata_omits_it(turn, stops):
    markers = frozenset({"<end>", "<eos>"})
    template = "{% for m in messages %}" + turn + "{% endfor %}"
    metadata = ModelMetadata(
        template=template, markers=markers, control=markers, stops=frozenset({"<eos>"})
    )
    assert profile_of(metadata).stop_markers == stops


def test_an_endless_template_is_tried_only_once(monkeypatch):
    sandbox, trials = Sandbox(seconds=0.1), []
    render = sandbox.render
    monkeypatch.setattr(sandbox, "render", lambda *order: trials.append(order) or render(*order))
    monkeypatch.setattr(chat_template, "SANDBOX", sandbox)
    endless = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
    assert profile_of(ModelMetadata(template=endless + "<think>")).reasoning_format == "think"
    assert len(trials) == 1


def test_the_tool_template_shows_the_format_of_calls():
    metadata = metadata_of("think")
    profile = profile_of(replace(metadata, template=TURNS, tool_template=metadata.template))
    assert (profile.call_format, profile.tool_template) == ("hermes", metadata.template)


def test_a_cards_pooling_reaches_the_engine():
    files = ModelFiles("x", scripted_model("think", "llamacpp"), card(pooling="cls"))
    assert within_card(EngineSettings(), files).pooling == "cls"
