"""Ordinary and hostile replies of any length, for checking that parsing is linear."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from parsers import Event, Format, TextParser, TokenParser
from tests.parsers.harness import tokens_of

HARMONY, GEMMA = Format("harmony", "harmony"), Format("gemma", "gemma")
HERMES, XML, GLM = Format("think", "hermes"), Format("think", "qwen-xml"), Format("think", "glm")
DEEPSEEK, LLAMA = Format("think", "deepseek-r1"), Format(None, "llama3")
MISTRAL, M3 = Format("mistral", "mistral"), Format(None, "minimax-m3")
TOOLS = {"f": {"type": "object", "properties": {"a": {"type": "array"}, "s": {"type": "string"}}}}


@dataclass(frozen=True)
class Reply:
    """`head`, then `body` as often as it takes, then `tail`."""

    format: Format
    head: str
    body: str
    tail: str = ""


_CODE = "def tide(port):\n    return TABLES[port] + offset\n"
_M3 = "]<]minimax[>["
_CALL = '<tool_call>{"name": "f", "arguments": '
REPLIES = {
    "harmony prose": Reply(HARMONY, "<|channel|>final<|message|>", "The tide turns at six. "),
    "think prose": Reply(HERMES, "<think>", "The tide turns at six. ", "</think>Six."),
    "endless header": Reply(HARMONY, "<|channel|>final", " to= <|constrain|>x", "<|message|>"),
    "endless blank header": Reply(HARMONY, "<|start|>assistant<|channel|>", " ", "x"),
    "endless role": Reply(HARMONY, "<|start|>", "assistant "),
    "endless messages": Reply(HARMONY, "", "<|start|>assistant to=f<|message|>{}<|end|>"),
    "held white space": Reply(HERMES, "<think>a", " \n", "b"),
    "near-miss markers": Reply(XML, "<think>", "</think</tool_call<function<parameter"),
    "false blocks": Reply(HERMES, "", '<tool_call>{"'),
    "endless drafts": Reply(HERMES, "<think>", _CALL + "{}}</tool_call>\n", "No."),
    "giant string": Reply(HERMES, _CALL + '["', 'a\\"</tool_call>', '"]}</tool_call>'),
    "giant nesting": Reply(HERMES, _CALL, "[", "</tool_call>"),
    "giant invalid JSON": Reply(HERMES, _CALL + "{", ', "id"   :  "', "}</tool_call>"),
    "giant Gemma key": Reply(GEMMA, "<|tool_call>call:f{", "a b ", "<tool_call|>"),
    "giant Gemma array": Reply(GEMMA, "<|tool_call>call:f{a:[", '<|"|>b<|"|>,', "None]}"),
    "giant XML value": Reply(
        XML, "<function=f><parameter=a>", "</parameter> a", "</parameter></function>"
    ),
    "endless GLM keys": Reply(GLM, "<tool_call>f", "<arg_key>a</arg_key><arg_value>1</arg_value>"),
    "endless DeepSeek calls": Reply(
        DEEPSEEK, "", "<｜tool▁call▁begin｜>f<｜tool▁sep｜>{}<｜tool▁call▁end｜>"
    ),
    "giant Llama builtin": Reply(LLAMA, '<|python_tag|>f.call(a="', '",  b', ")"),
    "endless Mistral array": Reply(MISTRAL, "[TOOL_CALLS][", '{"name": "f"}, '),
    "JSON file": Reply(HERMES, _CALL + '{"s": "', _CODE.replace("\n", "\\n"), '"}}</tool_call>'),
    "XML file": Reply(XML, "<function=f>\n<parameter=s>\n", _CODE, "</parameter></function>"),
    "Gemma file": Reply(GEMMA, '<|tool_call>call:f{s:<|"|>', _CODE, '<|"|>}<tool_call|>'),
    "XML edits": Reply(XML, "<function=f><parameter=a>[", "{'old': 'a = 1'}, ", "]</parameter>"),
    "quoted keys": Reply(XML, "<function=f><parameter=s>", "a\n<parameter=a>\n<parameter=b>"),
    "endless open values": Reply(XML, "", "<function=f><parameter=a><parameter=s>x\n"),
    "misspelled keys": Reply(XML, "<function=f><parameter=s>", "<parameter>a</parameter><a>"),
    "Gemma quotes": Reply(GEMMA, '<|tool_call>call:f{s:<|"|>', 'a <|"|>b<|"|> ', '<|"|>}'),
    "Python quotes": Reply(Format(None, "lfm2"), "<|tool_call_start|>[f(s='", "it's 'a', ", "')]"),
    "untagged call": Reply(HERMES, '```json\n{"name": "f", "arguments": {"s": "', "a b ", '"}}!'),
    "nested elements": Reply(M3, f'{_M3}<invoke name="f">', f"{_M3}<a>"),
    "Kimi K3 markers": Reply(Format("kimi-k3", "kimi-k3"), "", "<|close|>response<|open|>think"),
}


class Tokens:
    """A reply of `length` tokens or just over, and a vocabulary of its markers and short words."""

    def __init__(self, reply: Reply, length: int) -> None:
        self._format = reply.format
        added = sorted(tokens_of(reply.format.markers))
        token = re.compile("|".join([*map(re.escape, added), r" ?\w{1,4}", "."]), re.DOTALL)
        head, body, tail = (token.findall(text) for text in (reply.head, reply.body, reply.tail))
        ids = {text: place for place, text in enumerate(dict.fromkeys(added + head + body + tail))}
        self.pieces = [text.encode() for text in ids]
        self.markers = {text: ids[text] for text in added}
        self.control = {ids[text] for text in tokens_of(reply.format.control)}
        self.ids = [ids[text] for text in head + body * -(-length // len(body)) + tail]

    def steps(self, lexer: str, *, deltas: bool = False) -> Sequence[Callable[[], list[Event]]]:
        """The calls that parse the reply: one for each token, and one to finish."""
        parser: TokenParser | TextParser
        if lexer == "tokens":
            parser = TokenParser(self._format, TOOLS, vocabulary=self, deltas=deltas)
            feeds = [partial(parser.feed, token) for token in range(len(self.pieces))]
        else:
            parser = TextParser(self._format, TOOLS, vocabulary=self, deltas=deltas)
            feeds = [
                partial(parser.feed, piece, token >= len(self.markers))
                for token, piece in enumerate(self.pieces)
            ]
        return [*(feeds[token] for token in self.ids), parser.finish]
