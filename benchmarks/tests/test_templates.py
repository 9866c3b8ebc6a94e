from click.testing import CliRunner

from benchmarks.templates import main
from runner.models.metadata import read_metadata
from tests.support.models import SCRIPTED, SMOLLM
from tests.support.prompts import model_path


def test_it_counts_what_passes_and_names_what_fails(tmp_path):
    templates = {
        "Qwen-Qwen3-0.6B": (SCRIPTED / "think.jinja").read_text(),
        "openai-gpt-oss-120b": (SCRIPTED / "harmony.jinja").read_text(),
        "SmolLM2": read_metadata(model_path(SMOLLM, "mlx")).template,
        "broken": "{{ raise_exception('Never.') }}",
    }
    for name, source in templates.items():
        (tmp_path / f"{name}.jinja").write_text(source)
    assert CliRunner().invoke(main, [str(tmp_path)]).output.splitlines() == [
        "broken: renders a tool loop: The model's chat template failed on this request: Never.",
        "",
        "  4 of   4  resolves to the labelled formats",
        "  3 of   4  renders a tool loop",
        "  3 of   3  renders every accepted body, losing no text",
        "  3 of   3  keeps quoted markers as text",
        "  3 of   3  shows schemas and names whole",
        "  2 of   2  has one empty reasoning block at most",
        "  2 of   2  parses a rendered call back",
    ]
