import pytest

from parsers import Format, detect

HARMONY = ["<|start|>", "<|end|>", "<|channel|>", "<|message|>", "<|return|>", "<|call|>"]
GEMMA = ["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>']
QWEN = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
HERMES = '<tool_call>{"name": {{ name }}, "arguments": {{ arguments }}}</tool_call>'
DEEPSEEK = "<｜tool▁call▁begin｜>{{ name }}<｜tool▁sep｜>"


@pytest.mark.parametrize(
    ("markers", "template", "reasoning", "calls"),
    [
        ([], "", None, None),
        (["<|im_start|>", "<|im_end|>"], "<|im_start|>{{ role }}", None, None),
        (HARMONY, "", "harmony", "harmony"),
        (["<|start|>", "<|message|>"], "<|start|>{{ role }}<|message|>", None, None),
        ([], "<|start|>assistant<|channel|>final<|message|>", "harmony", "harmony"),
        (GEMMA, "", "gemma", "gemma"),
        (QWEN, "{{ content }}", None, None),
        (QWEN, "{{ content.split('</think>')[-1] }}", "think", None),
        (QWEN, "<think>" + HERMES, "think", "hermes"),
        ([], HERMES.replace('"', '\\"'), None, "hermes"),
        ([], "{{ '<tool_call>\n' }}\n{% if x %}{{ '{\"name\": ' }}</tool_call>", None, "hermes"),
        ([], '<tool_call></tool_call> <tool_calls>[{"name": f}]</tool_calls>', None, None),
        (QWEN, HERMES + "<function=f><parameter=a>", None, "qwen-xml"),
        (QWEN, "<think><tool_call>f<arg_key>a</arg_key><arg_value>", "think", "glm"),
        ([], "<think>" + DEEPSEEK + "```json", "think", "deepseek-r1"),
        ([], "<think>" + DEEPSEEK, "think", "deepseek-v3"),
        ([], '<|start_header_id|>{"name": f, "parameters": a}', None, "llama3"),
        ([], "<|start_header_id|>{{ role }}", None, None),
        ([], "[THINK][/THINK][TOOL_CALLS]f[ARGS]", "mistral", "mistral"),
        ([], "[TOOL_CALLS]f[CALL_ID]i[ARGS]", None, "mistral-small"),
        ([], "[TOOL_CALLS][", None, "mistral-nemo"),
    ],
)
def test_detect(markers, template, reasoning, calls):
    assert detect(markers, template) == Format(reasoning, calls)


def test_an_unknown_format_names_the_known_ones():
    with pytest.raises(ValueError, match=r"unknown call format 'qwen'; use one of .*qwen-xml"):
        Format("think", "qwen")
