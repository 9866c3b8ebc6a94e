from hypothesis import given
from hypothesis import strategies as st

from runner.generation.stop_strings import StopStrings

TEXT = st.text("ab€", max_size=5)


@given(st.lists(TEXT, max_size=8), st.lists(TEXT, max_size=3))
def test_any_split_stops_where_single_characters_would(pieces, stops):
    text = "".join(pieces)
    expected = (text, "")
    for end in range(len(text), 0, -1):
        if found := [stop for stop in stops if stop and text[:end].endswith(stop)]:
            longest = max(found, key=len)
            expected = (text[: end - len(longest)], longest)

    matcher, said = StopStrings(stops), ""
    for piece in pieces:
        if not matcher.matched:
            said += matcher.feed(piece)
    assert (said + matcher.flush(), matcher.matched) == expected


def test_only_a_possible_start_is_held_back():
    matcher = StopStrings(["END"])
    assert [matcher.feed(piece) for piece in ("an E", "N", "d E")] == ["an ", "", "ENd "]


def test_each_character_is_tried_as_a_start_a_bounded_number_of_times(monkeypatch):
    matcher = StopStrings([f"a{n}".ljust(1024, "x") for n in range(63)] + ["a" * 1023 + "b"])
    tries, begins_stop = [], matcher._begins_stop
    monkeypatch.setattr(matcher, "_begins_stop", lambda text: tries.append(1) or begins_stop(text))
    assert "".join(matcher.feed("a") for _ in range(3000)) == "a" * (3000 - 1023)
    assert len(tries) <= 2 * 3000
    assert (matcher.feed("b"), matcher.matched) == ("", "a" * 1023 + "b")
