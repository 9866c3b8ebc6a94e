import pytest
from click.testing import CliRunner

from benchmarks.peers.__main__ import main
from benchmarks.peers.lines import Line, Score
from benchmarks.peers.pairing import interleave
from benchmarks.peers.results import Measured, Results
from benchmarks.peers.routers import growth_of
from benchmarks.peers.rows import ROWS, named
from benchmarks.peers.table import table
from benchmarks.peers.targets import LINES


def rounds(*pairs):
    def figures(value):
        return {"x": value, "cpu_ms_per_token": value / 10}

    return [{"Tutti": figures(ours), "peer": figures(theirs)} for ours, theirs in pairs]


def line(score, **target):
    return Line("row", "Work", "x", "ms", "peer", score, **target)


def test_each_contender_goes_first_in_turn_on_the_same_work():
    calls = []
    interleave({name: name for name in "abc"}, 3, lambda *call: calls.append(call))
    assert "".join(name for name, _ in calls) == "abcbcacab"
    assert [number for _, number in calls] == [0, 0, 0, 1, 1, 1, 2, 2, 2]


def test_pairing_cancels_a_machine_that_slows_down():
    assert line(Score.RATE).scores(rounds((200, 100), (20, 10), (2, 1))) == (2, 2, 2)


@pytest.mark.parametrize(
    ("judged", "pairs", "verdict"),
    [
        (line(Score.RATE, at_least=1), [(10, 10)], "met"),
        (line(Score.RATE, at_least=1), [(9.999, 10)], "missed"),
        (line(Score.RATE, at_least=1), [(8, 10), (11, 10), (12, 10)], "met, close"),
        (line(Score.RATE, at_least=1), [(8, 10), (9, 10), (99, 10)], "missed, close"),
        (line(Score.COST, at_least=2), [(5, 10)], "met"),
        (line(Score.COST, at_least=2), [(10, 5)], "missed"),
        (line(Score.EXCESS, at_most=150), [(700, 600)], "met"),
        (line(Score.EXCESS, at_most=150), [(800, 600)], "missed"),
        (line(Score.OURS, at_most=3), [(4, 100)], "missed"),
        (line(Score.RATE), [(1, 2)], ""),
    ],
)
def test_verdicts(judged, pairs, verdict):
    assert judged.verdict(rounds(*pairs)) == verdict


def test_growth_tells_a_line_from_a_parabola():
    sizes = (10, 12_500, 50_000)
    assert growth_of(*(2 + size / 5000 for size in sizes)) == pytest.approx(1)
    assert growth_of(*(2 + (size / 10_000) ** 2 for size in sizes)) > 3


def test_a_line_of_the_table():
    results = Results(rows={"row": Measured(rounds((10, 20), (10, 30), (10, 40)), "")})
    assert table([line(Score.COST, at_least=2)], results).splitlines()[2] == (
        "| Work | 10.0 ms | peer | 30.0 ms | 3.00× (2.50 to 3.50) | 1.00 / 3.00 | 3 | ≥ 2× | met |"
    )


def test_a_smoke_run_meets_no_target():
    results = Results(rows={"row": Measured(rounds((9, 1)), "", smoke=True)})
    assert table([line(Score.RATE, at_least=1)], results).endswith("| smoke run |")


def test_every_row_has_a_target_and_every_line_a_row():
    assert {line.row for line in LINES if line.has_target} == set(ROWS)
    assert {line.row for line in LINES} == set(ROWS)


def test_a_name_chooses_a_row_or_its_family():
    assert named("prose") == ["prose-1", "prose-3", "prose-8", "prose-16"]
    assert named("prose-1") == ["prose-1"]
    assert named("pro") == []


def test_saved_rows_are_redrawn_and_the_others_are_not_run(tmp_path):
    pair = {"Tutti": 30, "mlx_lm.server": 20}
    measured = [{name: {"tokens_per_second": n, "cpu_ms_per_token": 1} for name, n in pair.items()}]
    Results(rows={"mlx-4": Measured(measured, "on a desk")}).save(tmp_path / "results.json")
    result = CliRunner().invoke(main, ["--redraw", "--out", str(tmp_path)])
    assert "| 1.50× |" in result.stdout
    assert result.stdout.count("not run") == len(LINES) - 1
    assert "1 met and 0 missed" in (tmp_path / "table.md").read_text()
    assert "1.50×" in (tmp_path / "plot.svg").read_text()


@pytest.mark.parametrize("text", ["{", '{"version": 99}'])
def test_results_that_cannot_be_read_are_left_as_they_are(tmp_path, text):
    (tmp_path / "results.json").write_text(text)
    result = CliRunner().invoke(main, ["--redraw", "--out", str(tmp_path)])
    assert "choose another --out" in result.stderr
    assert (tmp_path / "results.json").read_text() == text
