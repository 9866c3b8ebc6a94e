import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from coordinator.api.limits import MAX_CONTAINERS, MAX_NESTING
from coordinator.api.parsing import parse_json
from coordinator.errors import ApiError

VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e300, 1e300) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=8,
)
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]


def refusal_of(data):
    with pytest.raises(ApiError) as caught:
        parse_json(data)
    assert caught.value.status == 400
    return caught.value.message


@given(VALUES, st.sampled_from(ENCODINGS), st.booleans())
def test_json_reads_the_same_in_any_unicode_encoding(value, encoding, escaped):
    data = json.dumps({"v": value}, ensure_ascii=escaped, indent=1).replace("\n", "\r\n")
    assert parse_json(data.encode(encoding)) == {"v": value}


@given(st.text(st.sampled_from(["\ud83c", "\udf27", "🌧", "\\", "u"]), max_size=8))
def test_only_lone_surrogates_are_replaced(text):
    text += "\\ud83c"
    expected = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    assert parse_json(json.dumps({text: text}).encode()) == {expected: expected}


@given(st.binary(max_size=30) | st.text('{}[]",:\\u0dN1e9-', max_size=20).map(str.encode))
def test_any_bytes_give_json_or_a_400(data):
    try:
        value = parse_json(data)
    except ApiError as error:
        assert error.status == 400
        error.message.encode()
    else:
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()


@pytest.mark.parametrize("number", ["NaN", "Infinity", "-Infinity", "1e999", "9" * 5000])
def test_a_number_that_json_lacks_is_named(number):
    assert refusal_of(b'{"a": [0, {"b": %b}]}' % number.encode()).startswith("a[1].b: ")


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "it is empty"),
        (b'{\n  "a": 1\n  "b": 2}', "line 3, column 3"),
        (b"{'a': 1}", "double quotes"),
        ('{"a": "café"}'.encode("cp1252"), "not valid UTF-8 at byte 10"),
        (b"NaN", "body: expected a finite number"),
    ],
)
def test_the_fault_is_placed(data, words):
    assert words in refusal_of(data)


def test_nesting_is_bounded():
    assert parse_json(b"[" * MAX_NESTING + b"]" * MAX_NESTING)
    for depth in (MAX_NESTING + 1, 100_000):
        for inside in (b"", b"NaN"):
            assert refusal_of(b"[" * depth + inside + b"]" * depth)
        assert "nested" in refusal_of(b"[" * depth + b"]" * depth)


def test_containers_are_bounded_but_brackets_in_text_are_not():
    assert "arrays and objects" in refusal_of(b"[" + b"[]," * MAX_CONTAINERS + b"0]")
    text = '\\"[{' * MAX_CONTAINERS
    assert parse_json(json.dumps([text]).encode()) == [text]
