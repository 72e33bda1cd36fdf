"""OpenAI's own client, against a real server with a tiny Llama, which NumPy checks."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ingot
from server_support import answer_of, serving, wait_until
from tiny_llama import START, TinyLlama, byte_tokenizer, log_softmax

openai = pytest.importorskip("openai")
pytest.importorskip("uvicorn")
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # OpenAI's client says so of /v1/completions.

BYTES = byte_tokenizer()
HELLO = [{"role": "user", "content": "Héllo, a secret"}]
ENDLESS = {"model": "tiny", "prompt": "a", "max_tokens": 30_000, "ignore_eos": True}
UNIT = {"$ref": "#/$defs/unit"}
WEATHER = {
    "type": "object",
    "properties": {"unit": UNIT, "days": {"type": "integer", "minimum": 1, "maximum": 7}},
    "required": ["unit", "days"],
    "additionalProperties": False,
    "$defs": {"unit": {"enum": ["C", "F"]}},
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": WEATHER}},
    {"type": "function", "function": {"name": "time"}},
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models") / "tiny"
    folder.mkdir()
    model = TinyLlama(folder, vocabulary=258, context=32768).with_tokenizer()
    model.merged = model.lora(folder.parent / "lora", 4)
    return model


@pytest.fixture(scope="module")
def llm(model):
    return ingot.LLM(model.folder, "cpu", threads=1)


@pytest.fixture(scope="module")
def server(model):
    words = [
        "--adapter",
        f"legal={model.folder.parent}/lora",
        "--max-queue-size",
        "1",
        "--max-queue-time",
        "3600",
    ]
    with serving(model.folder, "--cpu", *words) as server:
        yield server
        assert "secret" not in server.log()


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=f"http://{server.http}/v1", api_key="none", max_retries=0) as client:
        yield client


def tokens_in(entries):
    """By GPT-2's alphabet, in which each byte is a printable character."""
    alphabet = {}
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = iter(range(256, 512))
    for byte in range(256):
        alphabet[bytes([byte])] = BYTES.token_to_id(chr(byte if byte in printable else next(others)))
    return [(alphabet | {b"<s>": 0, b"</s>": 1})[bytes(entry.bytes)] for entry in entries]


def test_models(client):
    assert [each.id for each in client.models.list()] == ["tiny", "legal"]
    assert client.models.retrieve("legal").parent == "tiny"


@pytest.mark.parametrize("name", ["tiny", "legal"])
def test_a_chat_has_the_models_tokens_and_log_probabilities(client, model, name):
    reply = client.chat.completions.create(
        model=name, messages=HELLO, max_tokens=12, logprobs=True, top_logprobs=3
    )
    (choice,) = reply.choices
    entries, weights = choice.logprobs.content, model.merged if name == "legal" else None
    prompt = BYTES.encode(f"<s>user: {HELLO[0]['content']}</s>\nassistant:", add_special_tokens=False).ids
    tokens = tokens_in(entries)
    model.check(prompt, tokens, [entry.logprob for entry in entries], weights=weights)
    assert (choice.message.content, reply.model) == (BYTES.decode(tokens), name)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(prompt), len(tokens))
    expected = log_softmax(model.logits(prompt + tokens, weights))[len(prompt) - 1 : -1]
    for entry, row in zip(entries, expected, strict=True):
        found = [each.logprob for each in entry.top_logprobs]
        np.testing.assert_allclose(found, np.sort(row)[:-4:-1], atol=2e-4)
        np.testing.assert_allclose(found, row[tokens_in(entry.top_logprobs)], atol=2e-4)


def test_completions_of_several_prompts_and_copies(client, llm):
    settings = {"max_tokens": 9, "temperature": 0.8, "top_p": 0.9}
    reply = client.completions.create(model="tiny", prompt=["ab", "é"], n=2, seed=5, logprobs=1, **settings)
    expected = [
        llm.generate([p], seed=seed, logprobs=True, **settings)[0] for p in ("ab", "é") for seed in (5, 6)
    ]
    assert [(each.index, each.text) for each in reply.choices] == [
        (i, x.text) for i, x in enumerate(expected)
    ]
    np.testing.assert_allclose(reply.choices[3].logprobs.token_logprobs, expected[3].logprobs, atol=1e-4)
    assert reply.usage.total_tokens == 6 + sum(len(each.tokens) for each in expected)
    echoed = client.completions.create(model="tiny", prompt=BYTES.encode("ab").ids, echo=True).choices[0]
    assert echoed.text == "ab" + llm.generate(["ab"], 16)[0].text


def test_streams_side_by_side_are_not_crossed(client, llm):
    def stream(seed):
        options = {"max_tokens": 40, "temperature": 1, "seed": seed}
        *chunks, last = client.chat.completions.create(
            model="tiny", messages=HELLO, stream=True, stream_options={"include_usage": True}, **options
        )
        expected = llm.chat(HELLO, **options)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected.text
        assert (chunks[0].choices[0].delta.role, chunks[-1].choices[0].finish_reason) == (
            "assistant",
            expected.finish_reason,
        )
        assert (last.choices, last.usage.completion_tokens) == ([], len(expected.tokens))

    with ThreadPoolExecutor(6) as threads:
        list(threads.map(stream, range(12)))


def test_stop_strings(client, llm):
    settings = {"max_tokens": 99, "temperature": 1, "seed": 1}
    text = llm.generate(["a"], ignore_eos=True, **settings)[0].text
    stop = next(letter for letter in text[20:] if letter.isascii())
    (expected,) = llm.generate(["a"], stop=stop, ignore_eos=True, **settings)
    call = {"model": "tiny", "prompt": "a", "stop": stop, "extra_body": {"ignore_eos": True}} | settings
    reply = client.completions.create(**call)
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == (text[: text.index(stop)], "stop")
    assert reply.usage.completion_tokens == len(expected.tokens)
    assert (
        "".join(chunk.choices[0].text for chunk in client.completions.create(stream=True, **call))
        == expected.text
    )


def assert_weather(text):
    value = json.loads(text)
    assert value.keys() == {"unit", "days"} and value["unit"] in "CF" and value["days"] in range(1, 8)


def test_response_format(client):
    form = {"type": "json_schema", "json_schema": {"name": "w", "strict": True, "schema": WEATHER}}
    reply = client.chat.completions.create(
        model="tiny", messages=HELLO, response_format=form, n=3, temperature=1
    )
    for choice in reply.choices:
        assert_weather(choice.message.content)
    reply = client.chat.completions.create(
        model="tiny", messages=HELLO, response_format={"type": "json_object"}, max_tokens=2
    )
    assert reply.choices[0].message.content.startswith("{")


@pytest.mark.parametrize(
    "schema", [{"$ref": "#"}, {"type": "object", "properties": {"secret": UNIT}, "required": ["secret"]}]
)
def test_a_schema_that_leads_nowhere_is_refused_and_not_logged(server, schema):
    form = {"type": "json_schema", "json_schema": {"schema": schema | {"$defs": {"unit": UNIT}}}}
    status, answer = server.call(
        "/v1/chat/completions", {"model": "tiny", "messages": HELLO, "response_format": form}
    )
    assert status == 400 and "json_schema" in answer["error"]["message"]
    assert "json_schema" not in server.log()
    wait_until(lambda: server.metric("ingot_kv_cache_usage_ratio", "tiny") == 0)


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "weather"}}])
def test_a_forced_call_has_no_text_for_the_format_which_must_still_be_valid(server, choice):
    def call(schema):
        form = {"type": "json_schema", "json_schema": {"schema": schema}}
        fields = {"tools": TOOLS, "tool_choice": choice, "response_format": form}
        return server.call("/v1/chat/completions", {"model": "tiny", "messages": HELLO} | fields)

    message = call({"type": "integer"})[1]["choices"][0]["message"]
    assert message["content"] is None and len(message["tool_calls"]) == 1
    for schema in ({"type": "x"}, {"$ref": "#"}):
        status, answer = call(schema)
        assert status == 400 and "json_schema" in answer["error"]["message"]


def test_a_tool_is_called_and_its_result_goes_back(client):
    named = {"type": "function", "function": {"name": "weather"}}
    call = {"model": "tiny", "messages": HELLO, "tools": TOOLS, "temperature": 1}
    (choice,) = client.chat.completions.create(tool_choice=named, **call).choices
    (made,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, made.function.name) == (
        "tool_calls",
        None,
        "weather",
    )
    assert_weather(made.function.arguments)

    with client.chat.completions.stream(tool_choice="required", **call) as stream:
        (streamed,) = stream.get_final_completion().choices[0].message.tool_calls
    assert streamed.function.name in ("weather", "time") and isinstance(
        json.loads(streamed.function.arguments), dict
    )

    call["messages"] = [*HELLO, choice.message, {"role": "tool", "tool_call_id": made.id, "content": "rain"}]
    offered, withheld = (
        client.chat.completions.create(tool_choice=x, max_tokens=3, **call) for x in ("auto", "none")
    )
    assert offered.usage.prompt_tokens > withheld.usage.prompt_tokens > 100


def test_the_values_in_a_tools_schema_are_not_taken_for_schemas(client):
    value = {"$id": "a", "$ref": "#/b"}
    parameters = WEATHER | {"properties": {"a": {"const": value}, "enum": UNIT}, "required": ["a", "enum"]}
    parameters["type"] = ["null", "object"]  # Arguments are an object all the same.
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    reply = client.chat.completions.create(model="tiny", messages=HELLO, tools=tools, tool_choice="required")
    arguments = json.loads(reply.choices[0].message.tool_calls[0].function.arguments)
    assert arguments["a"] == value and arguments["enum"] in ("C", "F")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"logit_bias": {"5": 10}}, "logit_bias"),
        ({"reasoning_effort": "high"}, "reasoning_effort"),
        ({"made_up": 1}, "made_up"),
        ({"store": True}, "store"),
        ({"n": 0}, "$.n"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": "1"}, "temperature"),
        ({"max_tokens": 32768}, "the context is 32768"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"stream_options": {"include_usage": True}}, "needs stream"),
        ({"tool_choice": "required"}, "not among the tools"),
        (
            {"tools": [{"type": "function", "function": {"name": "f", "parameters": {"type": "string"}}}]},
            "type object",
        ),
        ({"messages": [HELLO[0] | {"images": ["a"]}]}, "'images'"),
        ({"messages": [{"role": "user", "content": [{"type": ""}]}]}, "must be text"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user", "content": "a" * 2**20}]}, "characters"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, "Unicode"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]}, "image_url"),
        (
            {
                "response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "x"}}},
                "stream": True,
            },
            "schema",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_honoured_is_refused(server, fields, cause):
    status, answer = server.call("/v1/chat/completions", {"model": "tiny", "messages": HELLO} | fields)
    assert status == 400 and cause in answer["error"]["message"]


@pytest.mark.parametrize(
    "fields",
    [
        {"suffix": "a"},
        {"best_of": 3},
        {"echo": True, "logprobs": 0},
        {"prompt": []},
        {"prompt": [[]]},
        {"prompt": [START, 999]},
        {"prompt": [-1], "echo": True},
        {"prompt": [1, "a"]},
    ],
    ids=str,
)
def test_the_same_for_completions(server, fields):
    assert server.call("/v1/completions", {"model": "tiny", "prompt": "a"} | fields)[0] == 400


def test_fields_that_ask_for_nothing_are_accepted(server):
    idle = {
        "logit_bias": {},
        "user": "me",
        "suffix": None,
        "store": False,
        "max_tokens": 1,
        "seed": -1,
        "top_p": 0,
    }
    assert server.call("/v1/completions", {"model": "tiny", "prompt": "a"} | idle)[0] == 200


def test_a_name_is_never_a_path(client, model):
    for name in (str(model.folder), str(model.folder.parent / "lora")):
        with pytest.raises(openai.NotFoundError):
            client.completions.create(model=name, prompt="a")


@pytest.mark.parametrize("streams", [False, True])
def test_a_full_queue_refuses_and_a_client_that_leaves_frees_its_pages(server, streams):
    def count(outcome):
        return server.metric("ingot_requests_total", "tiny", outcome=outcome)

    cancelled, refused = count("cancelled"), count("refused")
    hog = server.send("/v1/completions", ENDLESS | {"n": 64, "stream": streams})
    wait_until(lambda: server.metric("ingot_kv_cache_usage_ratio", "tiny") > 0)
    others = [server.send("/v1/completions", ENDLESS | {"max_tokens": 1}) for _ in range(2)]
    wait_until(lambda: count("refused") > refused)
    hog.close()
    assert sorted(answer_of(each)[0] for each in others) == [200, 503]
    wait_until(lambda: server.metric("ingot_kv_cache_usage_ratio", "tiny") == 0)
    assert count("cancelled") == cancelled + 1
    assert server.metric("ingot_time_to_first_token_seconds_count", "tiny") > 0
