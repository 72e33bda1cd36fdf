"""Tiny random Llama checkpoints, and the same model in NumPy, for tests that need no PyTorch."""

import json

import numpy as np
import tokenizers
from safetensors.numpy import save_file

HIDDEN, HEADS, KV_HEADS, HEAD, INNER, LAYERS = 32, 2, 1, 16, 48, 2
SPECIAL = ["<s>", "</s>"]
START, END = range(2)
TEMPLATE = """{{ bos_token }}
{%- for message in messages %}
    {% if message.role == "tool" %}{{ raise_exception("no tools here") }}{% endif %}
{{ message.role }}: {% generation %}{{ message.content }}{% endgeneration %}{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}{{ speaker | default("assistant") }}:{% endif %}"""


def byte_tokenizer():
    """The special tokens and 256 bytes, so that most characters take several tokens."""
    alphabet = [*SPECIAL, *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    made = tokenizers.Tokenizer(tokenizers.models.BPE({each: i for i, each in enumerate(alphabet)}, []))
    made.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    made.decoder = tokenizers.decoders.ByteLevel()
    made.add_special_tokens(SPECIAL)
    made.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", START)])
    return made


def log_softmax(x):
    x = x - x.max(-1, keepdims=True)
    return x - np.log(np.exp(x).sum(-1, keepdims=True))


class TinyLlama:
    def __init__(self, folder, vocabulary=270, context=256, logits=None):
        """With `logits`, the model gives those whatever it reads."""
        random = np.random.default_rng(0)
        self.folder, self.vocabulary = folder, vocabulary if logits is None else len(logits)
        shapes = {"lm_head": (self.vocabulary, HIDDEN), "model.embed_tokens": (self.vocabulary, HIDDEN)}
        norms = ["model.norm"]
        for layer in (f"model.layers.{number}." for number in range(LAYERS)):
            norms += [layer + "input_layernorm", layer + "post_attention_layernorm"]
            for name, heads in {"q": HEADS, "k": KV_HEADS, "v": KV_HEADS}.items():
                shapes[f"{layer}self_attn.{name}_proj"] = (heads * HEAD, HIDDEN)
            shapes[layer + "self_attn.o_proj"] = (HIDDEN, HEADS * HEAD)
            shapes[layer + "mlp.gate_proj"] = shapes[layer + "mlp.up_proj"] = (INNER, HIDDEN)
            shapes[layer + "mlp.down_proj"] = (HIDDEN, INNER)
        self.weights = {name: random.normal(0, 0.25, shape) for name, shape in shapes.items()}
        if logits is not None:
            self.weights = {name: np.zeros(shape) for name, shape in shapes.items()}
            self.weights["model.embed_tokens"] += 1
            self.weights["lm_head"][:, 0] = logits
        self.weights |= {name: np.ones(HIDDEN) for name in norms}
        save_file(
            {f"{name}.weight": np.float32(w) for name, w in self.weights.items()},
            folder / "model.safetensors",
        )
        config = {
            "model_type": "llama",
            "hidden_size": HIDDEN,
            "intermediate_size": INNER,
            "num_hidden_layers": LAYERS,
            "num_attention_heads": HEADS,
            "num_key_value_heads": KV_HEADS,
            "vocab_size": self.vocabulary,
            "max_position_embeddings": context,
            "rms_norm_eps": 1e-6,
            "eos_token_id": END,
        }
        self.write("config.json", config)

    def write(self, name, settings):
        (self.folder / name).write_text(json.dumps(settings))

    def with_tokenizer(self, template=TEMPLATE):
        byte_tokenizer().save(str(self.folder / "tokenizer.json"))
        settings = {"bos_token": {"content": "<s>"}, "eos_token": "</s>", "chat_template": template}
        self.write("tokenizer_config.json", settings)
        return self

    def lora(self, folder, rank):
        """Writes an adapter as PEFT does, and returns the weights with it merged in."""
        random, tensors, merged = np.random.default_rng(rank), {}, dict(self.weights)
        for name in (name for name in self.weights if name.endswith(("v_proj", "down_proj"))):
            a = random.normal(0, 0.2, (rank, merged[name].shape[1]))
            b = random.normal(0, 0.2, (merged[name].shape[0], rank))
            tensors |= {
                f"base_model.model.{name}.lora_{k}.weight": np.float32(x) for k, x in [("A", a), ("B", b)]
            }
            merged[name] = merged[name] + 4 / rank * b @ a
        folder.mkdir()
        save_file(tensors, folder / "adapter_model.safetensors")
        config = {"peft_type": "LORA", "r": rank, "lora_alpha": 4, "target_modules": ["v_proj", "down_proj"]}
        (folder / "adapter_config.json").write_text(json.dumps(config))
        return merged

    def logits(self, tokens, weights=None, cached=np.float64):
        """After each token. Keys and values are rounded to the type `cached`."""
        weights, count = weights or self.weights, len(tokens)
        turns = np.exp(1j * np.arange(count)[:, None] * 10000 ** -(np.arange(0, HEAD, 2) / HEAD))

        def normed(x):
            return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6)

        def rotated(x):
            pairs = (x[..., : HEAD // 2] + 1j * x[..., HEAD // 2 :]) * turns
            return np.concatenate([pairs.real, pairs.imag], -1)

        x = weights["model.embed_tokens"][tokens]
        for layer in (f"model.layers.{number}." for number in range(LAYERS)):
            q, k, v = (
                (normed(x) @ weights[f"{layer}self_attn.{name}_proj"].T)
                .reshape(count, -1, HEAD)
                .swapaxes(0, 1)
                for name in "qkv"
            )
            k, v = (x.astype(cached).astype(np.float64) for x in (rotated(k), v))
            scores = rotated(q) @ k.swapaxes(1, 2) / np.sqrt(HEAD)
            mixed = np.exp(log_softmax(np.where(np.tri(count), scores, -np.inf))) @ v
            x = x + mixed.swapaxes(0, 1).reshape(count, -1) @ weights[layer + "self_attn.o_proj"].T
            gate, up = (normed(x) @ weights[f"{layer}mlp.{name}_proj"].T for name in ("gate", "up"))
            x = x + (gate / (1 + np.exp(-gate)) * up) @ weights[layer + "mlp.down_proj"].T
        return normed(x) @ weights["lm_head"].T

    def check(self, prompt, tokens, logprobs, greedy=True, weights=None):
        """Judges each token by those before it, so that a near tie cannot fail what follows."""
        expected = log_softmax(self.logits([*prompt, *tokens], weights)[len(prompt) - 1 : -1])
        own = expected[np.arange(len(tokens)), tokens]
        np.testing.assert_allclose(logprobs, own, atol=2e-4)
        assert not greedy or np.all(own > expected.max(-1) - 2e-4)

    def prompts(self, lengths, seed=0):
        random = np.random.default_rng(seed)
        return [random.integers(0, self.vocabulary, length).tolist() for length in lengths]


def bytes_for(pages):
    """The `memory_limit` of a float32 cache with this many pages of 16 tokens, beside the spare one."""
    return (pages + 1) * 16 * LAYERS * 2 * KV_HEADS * HEAD * 4
