"""Ranks sentences by how well they answer a question, with the trained model all-MiniLM-L6-v2.

python examples/rank_sentences.py [QUESTION...]
"""

import sys
import time
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from tokenizers import Tokenizer

import ingot

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
SENTENCES = [
    "Knead the dough, let it rise for an hour, and put it in a hot oven.",
    "The striker scored twice in the second half.",
    "Jupiter is more massive than all the other planets together.",
    "Shares fell sharply after the central bank raised interest rates.",
    "Puppies need short walks and plenty of sleep.",
    "Restart the router if the connection keeps dropping.",
]
QUESTIONS = [
    "How do I make bread?",
    "Why is my wifi so unreliable?",
    "What should I know about raising a dog?",
]


def embed(program: ingot.Program, tokenizer: Tokenizer, texts: list[str]) -> NDArray[Any]:
    """A unit vector for each text: the direction of the sum of its tokens' vectors."""
    tokens = tokenizer.encode_batch(texts)
    inputs = {
        "input_ids": np.array([text.ids for text in tokens]),
        "attention_mask": np.array([text.attention_mask for text in tokens]),
        "token_type_ids": np.array([text.type_ids for text in tokens]),
    }
    states = np.asarray(program.run(inputs)["last_hidden_state"])
    sums = (states * inputs["attention_mask"][..., None]).sum(axis=1)
    units: NDArray[Any] = sums / np.linalg.norm(sums, axis=1, keepdims=True)
    return units


def main(questions: list[str]) -> None:
    model = hf_hub_download(REPOSITORY, "onnx/model.onnx")
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.enable_padding()  # To the longest text of a batch: the model's sizes stay symbolic.

    start = time.perf_counter()
    program = ingot.compile(model)
    sentences = embed(program, tokenizer, SENTENCES)
    print(
        f"Compiled {REPOSITORY} for {ingot.describe_target(program.target)} "
        f"and embedded {len(SENTENCES)} sentences in {time.perf_counter() - start:.1f} s."
    )
    for question in questions:
        start = time.perf_counter()
        similarities = sentences @ embed(program, tokenizer, [question])[0]
        print(f"\n{question}  ({1e3 * (time.perf_counter() - start):.1f} ms)")
        for index in np.argsort(-similarities)[:3]:
            print(f"  {similarities[index]:5.2f}  {SENTENCES[index]}")


if __name__ == "__main__":
    main(sys.argv[1:] or QUESTIONS)
