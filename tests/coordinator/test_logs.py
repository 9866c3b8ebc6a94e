import json
import logging

from hypothesis import given
from hypothesis import strategies as st

from coordinator.logs import JsonFormatter, TextFormatter


@given(st.text(), st.text())
def test_no_text_forges_a_line_or_commands_a_terminal(message, value):
    record = logging.makeLogRecord({"msg": message, "levelname": "INFO", "fields": {"node": value}})
    assert TextFormatter().format(record).isprintable()
    entry = json.loads(JsonFormatter().format(record))
    assert (entry["message"], entry["node"]) == (message, value)
