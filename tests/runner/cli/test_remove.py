import huggingface_hub
import pytest
from click.testing import CliRunner

from runner.cli.remove import rm
from runner.errors import RunnerError
from runner.models.catalog import Catalog
from runner.models.files import fetch, local_files
from runner.models.progress import format_size
from runner.models.spec import parse_spec
from tests.runner.models.test_external import LIBRARY, add_to_ollama, put
from tests.support.fake_hub import local_hub
from tests.support.models import scripted_model, small_model


@pytest.fixture
def hub(monkeypatch, tmp_path):
    monkeypatch.setattr("runner.models.hub._RETRY_SECONDS", 0)
    with local_hub(monkeypatch, tmp_path) as hub:
        weights = small_model().read_bytes()
        hub.repos["me/m"] = {f"m-{q}.gguf": weights + q.encode() for q in ("Q4_0", "Q8_0")}
        yield hub


def spec(text):
    return parse_spec(text, Catalog.load(), "llamacpp", offline=True)


def run(*words, answers=""):
    result = CliRunner().invoke(rm, list(map(str, words)), input=answers)
    assert isinstance(result.exception, RunnerError | SystemExit | None), result.exception
    return result.output + str(result.exception or "")


def large_files(folder):
    return [path for path in folder.rglob("*") if path.is_file() and path.stat().st_size > 10_000]


def test_it_says_what_it_frees_and_asks_first(hub, tmp_path):
    size = format_size(fetch(spec("me/m:Q4_0")).path.stat().st_size)
    fetch(spec("me/m:Q8_0"))
    hub.asked.clear()
    assert f"would free {size}" in run("me/m:Q4_0", "--dry-run", "--yes")
    for answers in ("", "n\n"):
        assert f"will free {size}" in run("me/m:Q4_0", answers=answers)
    assert local_files(spec("me/m:Q4_0"))
    assert f"Freed {size}" in run("me/m:Q4_0", answers="y\n")
    assert local_files(spec("me/m:Q8_0")) and not local_files(spec("me/m:Q4_0"))
    assert "not on this machine's disk" in run("me/m:Q4_0", "--yes")
    assert "Freed" in run("me/m", "--yes")
    assert not (tmp_path / "hub" / "models--me--m").exists() and not hub.asked


@pytest.mark.parametrize(("flags", "answers"), [(["--yes", "--shared"], ""), ([], "y\ny\n")])
def test_another_programs_download_goes_only_when_asked(hub, tmp_path, flags, answers):
    huggingface_hub.hf_hub_download("me/m", "m-Q8_0.gguf")
    for quant in ("Q4_0", "Q8_0"):
        fetch(spec(f"me/m:{quant}"))
    assert "Another program" in run("me/m", "--yes")
    assert "pass --shared" in run("me/m", answers="n\n")
    assert local_files(spec("me/m:Q8_0")) and not local_files(spec("me/m:Q4_0"))
    assert "Freed" in run("me/m", *flags, answers=answers)
    assert not large_files(tmp_path)


def test_a_source_goes_with_its_last_conversion(hub, tmp_path):
    hub.publish("me/s", scripted_model("gemma", "mlx"))
    kept, gone = (fetch(spec(f"me/s:{quant}")).path for quant in ("F16", "F32"))
    run("me/s:F32", "--yes")
    assert local_files(spec("me/s:F16")).path == kept and not gone.exists()
    run("me/s:F16", "--yes")
    assert not large_files(tmp_path) and not (tmp_path / "hub" / "models--me--s").exists()


def test_an_unfinished_download_can_be_deleted(hub, monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.DOWNLOAD_CHUNK_SIZE", 20_000)

    def interrupt(done, *_):
        if done:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fetch(spec("me/m"), interrupt)
    assert large_files(tmp_path)
    assert "unfinished" in run("me/m", "--yes") and not large_files(tmp_path)


def test_the_files_of_ollama_lm_studio_and_the_user_always_stay(hub, monkeypatch, tmp_path):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    monkeypatch.setenv("LMSTUDIO_HOME", str(tmp_path))
    weights = small_model().read_bytes()
    add_to_ollama(tmp_path, f"{LIBRARY}/a/3b", model=weights)
    put(tmp_path / "models" / "me" / "b-GGUF" / "b.gguf", weights)
    own = put(tmp_path / "own.gguf", weights)
    cures = {"a:3b": "ollama rm a:3b", "b": "My Models", "me/b-GGUF": "My Models", own: "yourself"}
    for name, cure in cures.items():
        assert cure in run(name, "--yes", "--shared")
    assert len(large_files(tmp_path)) == 3


def test_a_card_that_inherits_its_weights_does_not_delete_them(hub, tmp_path):
    (tmp_path / "helpdesk.toml").write_text('extends = "gpt-oss-20b"\nsystem = "Be kind."')
    assert "`runner rm gpt-oss-20b`" in run("helpdesk", "--yes", "--cards", tmp_path)
