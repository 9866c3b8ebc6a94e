"""Which projector a model gets."""

from dataclasses import replace

import pytest

from runner.errors import RunnerError
from runner.models.card import Card, Weights
from runner.models.card_reader import read_card
from runner.models.files import fetch, local_files
from runner.models.fit import memory_need
from runner.models.profile import Profile
from tests.support.random_gguf import random_projector


@pytest.fixture
def mmproj():
    return random_projector("gemma4v").read_bytes()


@pytest.fixture
def save(tmp_path, gguf_bytes, mmproj):
    def save(*names):
        (tmp_path / "ggufs").mkdir(exist_ok=True)
        for name in names:
            data = mmproj if "mmproj" in name.lower() else gguf_bytes
            (tmp_path / "ggufs" / name).write_bytes(data)
        return tmp_path / "ggufs"

    return save


def naming(projector, spec):
    return replace(spec, card=Card(weights=Weights(projector=str(projector))))


@pytest.mark.parametrize(
    "card", ["gemma-4-E4B-it", "gemma-4-26B-A4B-it", "Qwen3.5-4B", "Qwen3.5-9B"]
)
def test_a_cards_repo_brings_one_projector_and_then_needs_no_network(hub, spec, save, card):
    source = spec(card).source
    weights = f"{card}-{source.quant}.gguf"
    hub.publish(
        source.location, save(weights, *(f"mmproj-{t}.gguf" for t in ("BF16", "F16", "F32")))
    )
    files = fetch(spec(card))
    assert hub.downloaded == {weights, "mmproj-F16.gguf"} and files.describe(Profile()).vision
    hub.asked.clear()
    assert fetch(spec(card)) == local_files(spec(card)) == files and not hub.asked


@pytest.mark.parametrize(
    ("names", "chosen"),
    [
        (["mmproj-model-f16.gguf"], 0),
        (["MMPROJ.GGUF"], 0),
        (["mmproj-m-Q8_0.gguf", "mmproj-m-f16.gguf"], 1),
        (["mmproj-a-f16.gguf", "m.mmproj-Q8_0.gguf"], 1),
        (["._mmproj-F16.gguf", "mmproj-F32.gguf"], 1),
    ],
)
def test_a_folder_brings_its_projector(spec, save, names, chosen):
    assert fetch(spec(save("m-Q4_K_M.gguf", *names))).projector.name == names[chosen]


@pytest.mark.parametrize(
    "own", [None, "mmproj-m-it-f16.gguf", "M-it.mmproj-Q8_0.gguf", "m-it-mmproj.gguf"]
)
def test_a_file_named_alone_takes_only_a_projector_of_its_name(spec, save, own):
    folder = save("m-it-Q4_K_M.gguf", "mmproj-F16.gguf", "mmproj-m-F16.gguf", *filter(None, [own]))
    assert fetch(spec(folder / "m-it-Q4_K_M.gguf")).projector == (own and folder / own)


def test_a_card_names_a_file_a_folder_a_repo_or_none(hub, spec, save, mmproj, tmp_path):
    model = spec(folder := save("m.gguf", "mmproj-F16.gguf", "mmproj-Q8_0.gguf"))
    (tmp_path / "eye.gguf").write_bytes(mmproj)
    hub.publish("me/eyes", folder)
    for named, name in [
        ("eye.gguf", "eye.gguf"),
        ("./ggufs:Q8_0", "mmproj-Q8_0.gguf"),
        ("me/eyes:Q8_0", "mmproj-Q8_0.gguf"),
        ("none", None),
    ]:
        (tmp_path / "card.toml").write_text(f"[weights]\nprojector = '{named}'")
        carded = replace(model, card=read_card(tmp_path / "card.toml"))
        assert (local_files(carded) is None) == named.startswith("me/")
        files = fetch(carded)
        assert (files.projector and files.projector.name) == name and local_files(carded) == files
    assert hub.downloaded == {"mmproj-Q8_0.gguf"}


def test_a_projector_that_is_switched_off_is_not_downloaded(hub, spec, save):
    hub.publish("me/m", save("m.gguf", "mmproj-F16.gguf"))
    assert not fetch(naming("none", spec("me/m"))).describe(Profile()).vision
    assert hub.downloaded == {"m.gguf"}


@pytest.mark.parametrize(
    ("named", "words"),
    [
        ("{}/gone.gguf", "no mmproj GGUF is at .*gone.gguf: correct the card"),
        ("{}", "no mmproj GGUF is at"),
        ("me/m", "no mmproj GGUF is at me/m"),
        ("{}/m.gguf", "m.gguf is not a projector"),
    ],
)
def test_a_card_that_names_no_projector_is_refused(hub, spec, save, named, words):
    hub.publish("me/m", folder := save("m.gguf"))
    with pytest.raises(RunnerError, match=words):
        fetch(naming(named.format(folder), spec(folder)))


@pytest.mark.parametrize("fault", ["missing", "cut short"])
def test_cached_weights_serve_text_until_a_refresh_brings_their_projector(
    hub, spec, save, caplog, mmproj, fault
):
    hub.publish("me/m", save("m.gguf", "mmproj-F16.gguf"))
    path = fetch(spec("me/m")).projector
    if fault == "missing":
        path.unlink()
    else:
        path.write_bytes(mmproj[:-100])
    hub.asked.clear()
    assert fetch(spec("me/m")).projector is None and not hub.asked
    assert "reads only text" in caplog.text and "--refresh --engine llamacpp me/m" in caplog.text
    assert fetch(spec("me/m"), refresh=True).projector.read_bytes() == mmproj


def test_the_fit_check_counts_the_projector(hub, spec, save, mmproj):
    hub.publish("me/m", folder := save("m.gguf", "mmproj-F16.gguf"))
    without = memory_need(naming("none", spec("me/m")))
    named = [
        naming(source, spec("me/m")) for source in ("me/m", folder, folder / "mmproj-F16.gguf")
    ]
    for model in (spec("me/m"), spec(folder), *named):
        assert memory_need(model) - without == pytest.approx(1.05 * len(mmproj), abs=1)
    assert not hub.sent
