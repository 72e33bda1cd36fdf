"""Tokenizers, streams, stop strings, chat templates, schemas and the two commands."""

import json
import re
import subprocess
import sys

import numpy as np
import pytest
import tokenizers

import ingot
from ingot.llm import _command
from ingot.llm._tokenizer import Detokenizer, Tokenizer
from tiny_llama import START, TinyLlama, byte_tokenizer

BYTES = byte_tokenizer()
RANDOM = {"temperature": 1, "seed": 0, "ignore_eos": True}
HELLO = [{"role": "user", "content": "Hé"}]
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return TinyLlama(tmp_path_factory.mktemp("llama"), context=4096).with_tokenizer()


@pytest.fixture(scope="module")
def llm(model):
    return ingot.LLM(model.folder, "cpu")


def tokens_of(text):
    return BYTES.encode(text, add_special_tokens=False).ids


def test_a_text_is_its_tokens(model, llm):
    (result,) = llm.generate(["naïve"], 200, logprobs=True, **RANDOM)
    model.check([START, *tokens_of("naïve")], result.tokens, result.logprobs, greedy=False)
    assert (
        result.text == BYTES.decode(result.tokens) == "".join(llm.stream("naïve", max_tokens=200, **RANDOM))
    )


def sentencepiece_tokenizer():
    vocabulary = ["▁", "a", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    model = tokenizers.models.BPE(
        {each: i for i, each in enumerate(vocabulary)}, [("▁", "a")], byte_fallback=True
    )
    made, decoders = tokenizers.Tokenizer(model), tokenizers.decoders
    made.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    made.add_special_tokens(["</s>"])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    made.decoder = decoders.Sequence(steps)
    return made


@pytest.mark.parametrize("make", [byte_tokenizer, sentencepiece_tokenizer])
def test_no_piece_has_a_broken_character(tmp_path, make):
    make().save(str(tmp_path / "tokenizer.json"))
    tokenizer = Tokenizer(tmp_path / "tokenizer.json")
    tokens, detokenizer = tokenizer.encode("a 日本語  a</s> a é🙂🙂 a"), Detokenizer(tokenizer)
    pieces = [detokenizer.add(token) for token in tokens]
    assert "".join(pieces) == tokenizer.decode(tokens) == "a 日本語  a a é🙂🙂 a"
    assert {"日", "🙂"} <= set(pieces)


def test_a_stop_string_ends_the_text_wherever_it_falls(tmp_path):
    logits = np.where(np.isin(np.arange(270), tokens_of("abc")), 0, -50)
    llm = ingot.LLM(TinyLlama(tmp_path, logits=logits).with_tokenizer().folder, "cpu")
    whole = llm.generate(["x"], 60, **RANDOM)[0].text
    for stop in [[whole[20:24]], [whole[31:36], whole[33:35]], [whole[-2:] + "x"], whole[:1]]:
        ends = [(whole.find(each) + len(each), whole.find(each)) for each in stop if each in whole]
        end, start = min(ends, default=(60, 60))
        (result,) = llm.generate(["x"], 60, stop=stop, **RANDOM)
        assert (result.text, result.tokens) == (whole[:start], tokens_of(whole[:end]))
        assert result.finish_reason == ("stop" if ends else "length")
        assert "".join(llm.stream("x", max_tokens=60, stop=stop, **RANDOM)) == result.text


def test_an_abandoned_stream_frees_its_pages(tmp_path):
    model = TinyLlama(tmp_path, context=2**16, logits=np.eye(270)[tokens_of("a")[0]]).with_tokenizer()
    llm = ingot.LLM(model.folder, "cpu")
    started, unstarted = (llm.stream("x", max_tokens=2**16) for _ in range(2))
    assert set(next(started)) == {"a"}
    assert llm.stats()["running"] == 2
    closed = llm.stream("x", max_tokens=2**16)
    closed.close()
    del started, unstarted
    assert llm.stats()["free_pages"] == llm.stats()["pages"]


def test_chat_renders_the_template(model, llm):
    for variables, speaker in [(None, "assistant"), ({"speaker": "me"}, "me")]:
        reply = llm.chat(HELLO, max_tokens=9, logprobs=True, template_variables=variables)
        model.check(tokens_of(f"<s>user: Hé</s>\n{speaker}:"), reply.tokens, reply.logprobs)
        assert "".join(llm.stream(HELLO, max_tokens=9, template_variables=variables)) == reply.text
    with pytest.raises(ingot.InputError, match="refuses these messages: no tools here"):
        llm.chat([{"role": "tool", "content": ""}])
    with pytest.raises(ingot.InputError, match="messages must be a list"):
        llm.chat("Hello")


@pytest.mark.parametrize(
    ("template", "error", "message"),
    [
        ("{{ messages.__class__.__mro__ }}", ingot.InputError, "unsafe"),
        ("{{ messages.append(1) }}", ingot.InputError, "unsafe"),
        ("{% if %}", ingot.ModelError, "is not valid"),
        (None, ingot.ModelError, "has no chat template"),
    ],
)
def test_a_bad_template_fails_only_chat(tmp_path, template, error, message):
    llm = ingot.LLM(TinyLlama(tmp_path).with_tokenizer(template).folder, "cpu")
    with pytest.raises(error, match=message):
        llm.chat(HELLO)
    assert llm.generate(["x"], 1)[0].tokens


@pytest.mark.parametrize("target", ["cpu", "cuda", "hip"], indirect=True)
def test_a_random_model_writes_json_that_fits_the_schema(model, target):
    fields = {"name": {"enum": ["é", "b"]}, "age": {"type": "integer", "minimum": 3, "maximum": 99}}
    schema = {"type": "object", "properties": fields, "required": [*fields], "additionalProperties": False}
    llm = ingot.LLM(model.folder, target)
    for result in llm.generate(
        model.prompts(range(1, 9)), temperature=1, top_p=0.9, seed=0, json_schema=schema
    ):
        value = json.loads(result.text)
        assert (value["name"] in "éb", 3 <= value["age"] <= 99, result.finish_reason) == (True, True, "stop")
    assert 3 <= json.loads(llm.chat(HELLO, json_schema=fields["age"]).text) <= 99
    for wrong in [{"type": "wrong"}, "{", {"enum": {1}}]:
        with pytest.raises(ingot.OptionError, match="json_schema is not valid"):
            llm.chat(HELLO, json_schema=wrong)
    assert llm.stats()["free_pages"] == llm.stats()["pages"]


def test_without_the_extra_tokens_work_and_the_rest_says_what_to_install(model, monkeypatch):
    for module in ("tokenizers", "jinja2", "huggingface_hub"):
        monkeypatch.setitem(sys.modules, module, None)
    llm = ingot.LLM(model.folder, "cpu")
    assert llm.generate([[3]], 1)[0].text is None
    for call in [lambda: llm.generate(["x"]), lambda: llm.chat(HELLO), lambda: ingot.LLM("owner/name")]:
        with pytest.raises(ImportError, match=r"pip install 'ingot-ml\[llm\]'"):
            call()


def command(*words, text=""):
    words = [sys.executable, "-m", "ingot", *map(str, words), "--target", "cpu"]
    done = subprocess.run(words, input=text.encode(), capture_output=True, timeout=300)
    return done.returncode, done.stdout.decode(), done.stderr.decode()


def test_the_commands(model, llm):
    status, out, notes = command("generate", model.folder, "naïve", "-n", 7)
    assert (status, out) == (0, llm.generate(["naïve"], 7)[0].text + "\n"), notes
    assert re.search(r"7 tokens, .* [\d.]+ tokens a second", notes)

    first = llm.chat(HELLO, max_tokens=7).text
    more = [{"role": "assistant", "content": first}, {"role": "user", "content": "More"}]
    replies = f"{first}\n{llm.chat(HELLO + more, max_tokens=7).text}\n"
    assert command("chat", model.folder, "-n", 7, text="\ufeffHé\r\n\r\nMore\n")[:2] == (0, replies)

    status, _, notes = command("generate", model.folder, "x" * 30, "--max-context", 20)
    assert status == 2
    assert "ingot: prompt 0 has 31 tokens, but the context is 20" in notes


def test_a_command_replaces_what_its_output_cannot_encode(model, monkeypatch, tmp_path):
    (tmp_path / "schema.json").write_text('{"const": "naïve"}', encoding="utf-8")
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    assert command("generate", model.folder, "x", "--json-schema", tmp_path / "schema.json")[:2] == (
        0,
        '"na?ve"\n',
    )


def test_a_chat_that_cannot_be_had_is_refused_before_any_line(tmp_path, monkeypatch, capsys):
    words = ["chat", str(TinyLlama(tmp_path).folder), "-t", "cpu"]
    monkeypatch.setattr(_command, "_lines", list)
    assert _command.main(words) == 2
    assert "no tokenizer.json" in capsys.readouterr().err
    monkeypatch.setattr(sys, "stdin", None)
    assert _command.main(words) == 2
    assert "standard input is closed" in capsys.readouterr().err


def test_a_command_calibrates_on_a_file(model, tmp_path, capsys):
    text = "The quick brown fox\njumps over the lazy dog. " * 4
    (tmp_path / "samples.txt").write_text(text, encoding="utf-8-sig", newline="\r\n")
    flags = ["-t", "cpu", "-p", "int4", "--calibration", str(tmp_path / "samples.txt"), "--ignore-eos"]
    assert _command.main(["generate", str(model.folder), "x", "-n", "30", *flags]) == 0
    llm = ingot.LLM(model.folder, "cpu", precision="int4", calibration=[text])
    assert capsys.readouterr().out == llm.generate(["x"], 30, ignore_eos=True)[0].text + "\n"


def test_a_chat_on_a_terminal_outlives_the_context(model, monkeypatch, capsys):
    monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
    monkeypatch.setattr(_command, "_lines", lambda: ["Hello"] * 8 + ["x" * 200])
    flags = ["-t", "cpu", "-n", "5", "--max-context", "120", "--system", "Hm", "--ignore-eos"]
    assert _command.main(["chat", str(model.folder), *flags]) == 0
    notes = capsys.readouterr().err
    assert notes.count("5 tokens, the first") == 8
    assert "its start is forgotten" in notes
    assert notes.count("but the context is 120") == 1


def test_files_as_windows_saves_them(tmp_path):
    folder = TinyLlama(tmp_path).with_tokenizer().folder
    (folder / "generation_config.json").write_text('{"do_sample": true, "top_k": 5.0}')
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}\nassistant:")
    expected = ingot.LLM(folder, "cpu").chat(HELLO, max_tokens=9, seed=1, logprobs=True)
    for file in [*folder.glob("*.json"), folder / "chat_template.jinja"]:
        file.write_text(file.read_text(encoding="utf-8"), encoding="utf-8-sig", newline="\r\n")
    assert ingot.LLM(folder, "cpu").chat(HELLO, max_tokens=9, seed=1, logprobs=True) == expected


def test_odd_generation_settings_name_their_file(tmp_path, caplog):
    folder = TinyLlama(tmp_path).folder
    settings = {"do_sample": True, "top_k": -1, "num_beams": 4, "typical_p": 1.0, "min_length": 0}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    llm = ingot.LLM(folder, "cpu")
    assert "generation_config.json' sets num_beams, which Ingot does not apply" in caplog.text
    with pytest.raises(ingot.ModelError, match=r"top_k is -1 in '.*generation_config\.json'"):
        llm.generate([[1]])
    assert llm.generate([[1]], 3, top_k=1) == llm.generate([[1]], 3, temperature=0)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cpu", "cuda", "hip"], indirect=True)
def test_a_trained_model_replies_as_in_transformers(target):
    transformers, torch = pytest.importorskip("transformers"), pytest.importorskip("torch")
    llm = ingot.LLM(SMOL, target, precision="fp32")
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    peer = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    for question in ["What is the capital of France?", "Repeat this: 日本語 🙂", "Write a haiku about rain."]:
        messages = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        expected = peer.generate(**prompt, max_new_tokens=40, do_sample=False)[0, prompt.input_ids.shape[1] :]
        reply = llm.chat(messages, max_tokens=40)
        assert reply.tokens == expected.tolist()
        assert reply.text == tokenizer.decode(expected, skip_special_tokens=True)
        assert "".join(llm.stream(messages, max_tokens=40)) == reply.text


def test_a_completion_keeps_its_first_space_and_a_reply_has_none(tmp_path):
    words = ["<s>", "</s>", "<unk>", "▁is", "▁Paris", "a", "b", "c"]
    model = TinyLlama(tmp_path, logits=[0, 0, 0, 0, 9.0, 0, 0, 0])
    pieces = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(words)}, "<unk>"))
    pieces.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    steps = tokenizers.decoders
    pieces.decoder = steps.Sequence([steps.Replace("▁", " "), steps.Fuse(), steps.Strip(" ", 1, 0)])
    pieces.add_special_tokens(words[:2])
    pieces.save(str(tmp_path / "tokenizer.json"))
    model.write("tokenizer_config.json", {"chat_template": "{{ messages[0].content }}"})
    llm = ingot.LLM(tmp_path, "cpu")
    assert "is" + llm.generate(["is"], 2)[0].text == pieces.decode([3, 4, 4]) == "is Paris Paris"
    assert llm.generate([[3, 0]], 3, stop=" Paris")[0].tokens == [4]
    assert llm.chat([{"role": "user", "content": "is"}], max_tokens=2).text == "Paris Paris"


def test_a_special_token_can_stop_a_completion(tmp_path):
    model = TinyLlama(tmp_path, logits=9.0 * (np.arange(270) == START)).with_tokenizer()
    (result,) = ingot.LLM(model.folder, "cpu").generate(["x"], 5, stop=BYTES.id_to_token(START))
    assert (result.text, result.tokens, result.finish_reason) == ("", [START], "stop")


def test_a_filter_samples_though_the_file_is_greedy(tmp_path):
    model = TinyLlama(tmp_path)
    model.write("generation_config.json", {"do_sample": False, "temperature": 0.0})
    llm, call = ingot.LLM(tmp_path, "cpu"), {"top_p": 0.95, "seed": 1, "ignore_eos": True}
    assert llm.generate([[2]], 20, **call) == llm.generate([[2]], 20, temperature=1, **call)


def test_template_variables_need_messages(llm):
    with pytest.raises(ingot.OptionError, match="template_variables"):
        llm.stream("x", template_variables={"a": 1})
    with pytest.raises(ingot.OptionError, match="must be a dict"):
        llm.chat(HELLO, template_variables=["a"])
