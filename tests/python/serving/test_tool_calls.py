"""The formats of tool calls, with templates in the style of each family."""

import json

import pytest

import ingot
from tiny_llama import TEMPLATE, TinyLlama, byte_tokenizer

pytest.importorskip("uvicorn")
from ingot.llm._tokenizer import Detokenizer
from ingot.serve._openai.requests import Function
from ingot.serve._openai.tools import CallFormat, CallReader, StrictCalls

BYTES = byte_tokenizer()
TAGGED, BARE = CallFormat(True), CallFormat(True, "", "parameters")
CALL = '{"name": "f", "arguments": {"a": "é}"}}'


def template(call):
    return (
        "{{ tools | tojson }}{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}"
        "{% for c in m.tool_calls or [] %}" + call + "{% endfor %}</s>{% endfor %}<s>assistant\n{{ '' }}"
    )


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (template("<think>\n</think>\n<tool_call>\n{{ c.function | tojson }}\n</tool_call>"), TAGGED),
        (
            template('{"name": "{{ c.function.name }}", "parameters": {{ c.function.arguments | tojson }}}'),
            BARE,
        ),
        (template("<s>[{{ c.function | tojson }}]"), CallFormat(True, "")),
        (template("to={{ c.function.name }} {{ c.function.arguments | tojson }}"), CallFormat()),
        (TEMPLATE, CallFormat()),
    ],
)
def test_a_template_shows_its_format(tmp_path, source, expected):
    llm = ingot.LLM(TinyLlama(tmp_path).with_tokenizer(source).folder, "ref")
    assert CallFormat.of(lambda *given: BYTES.decode(llm._chat_tokens(*given))) == expected


@pytest.mark.parametrize(
    ("form", "reply", "text", "count"),
    [
        (
            TAGGED,
            f"Let me see.\n<tool_call>\n{CALL}\n</tool_call>\n<tool_call>{CALL}</tool_call>",
            "Let me see.",
            2,
        ),
        (TAGGED, f"<tool_call>{CALL}</tool_call> Done.", "Done.", 1),
        (TAGGED, CALL, "", 1),
        (BARE, f" [{CALL}, {CALL}]", "", 2),
        (BARE, CALL.replace("arguments", "parameters"), "", 1),
        (TAGGED, "a < b <tool \n", None, 0),
        (TAGGED, f"So <tool_call>{CALL[:-3]}", None, 0),
        (TAGGED, CALL.replace('"f"', '"unknown"'), None, 0),
        (BARE, '[1] is {"name": 1}', None, 0),
        (BARE, f"Write {CALL}", None, 0),
    ],
)
def test_calls_are_parted_from_text_however_the_reply_is_cut(form, reply, text, count):
    for step in (1, 3, 1000):
        reader = CallReader(form, {"f"})
        written = "".join(reader.add(reply[at : at + step]) for at in range(0, len(reply), step))
        rest, calls = reader.finish()
        assert written + rest == (reply if text is None else text)
        assert [json.loads(call["function"]["arguments"]) for call in calls] == [{"a": "é}"}] * count


def test_a_strict_call_is_held_to_its_schema_and_the_text_around_it_is_free(tmp_path):
    llm = ingot.LLM(TinyLlama(tmp_path).with_tokenizer().folder, "ref")
    schema = TAGGED.schema(
        [Function("f", parameters={"properties": {"a": {"type": "boolean"}}, "required": ["a"]})]
    )
    strict = StrictCalls(llm._schemas.compile(schema), TAGGED, llm._schemas, Detokenizer(llm._tokenizer))

    def after(text):
        for token in BYTES.encode(text, add_special_tokens=False).ids:
            strict.add(token)
        bits = int.from_bytes(strict.mask(), "little")
        return {BYTES.decode([token]) for token in range(258) if bits >> token & 1}

    assert after("Hm {x} <tool_call>\n") > {"a", "{"}
    assert after('{"name": "') == {"f"}
    assert after('f", "arguments": {"a": ') == {"t", "f"}
    assert after("true}}") > {"a", "<"}
    assert after("</tool_call><tool_call>{") == {'"'}
