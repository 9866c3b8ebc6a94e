"""`<think>TEXT</think>`"""

from parsers.syntax import ReasoningFormat

OPEN, CLOSE = "<think>", "</think>"

REASONING = ReasoningFormat(
    signs=("</?think>",), open=OPEN, close=CLOSE, markers=(OPEN, CLOSE), spelled=(CLOSE,)
)
