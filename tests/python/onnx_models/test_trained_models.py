import numpy as np
import pytest

import ingot
import trained_models
from small_models import onnxruntime_outputs, relative_error

pytestmark = pytest.mark.slow
fast_targets = pytest.mark.parametrize("target", ["cpu", "cuda"], indirect=True)

# ImageNet's numbers for what two of the photographs show.
CATS = range(281, 286)
ESPRESSO = 967


@fast_targets
def test_minilm_matches_onnxruntime_at_any_length(target):
    tokenizers = pytest.importorskip("tokenizers")
    tokenizer = tokenizers.Tokenizer.from_file(str(trained_models.minilm_tokenizer()))
    tokenizer.enable_padding()
    model = trained_models.minilm()
    program = ingot.compile(model, target)
    assert program.inputs[0].shape == ("batch_size", "sequence_length")

    long = "An ingot is a piece of metal that is cast into a shape suitable for further work."
    for texts in (["Hello there.", long], [long * 5, "Yes.", long], ["Is it raining?", "No."], ["Copper"]):
        tokens = tokenizer.encode_batch(texts)
        inputs = {
            "input_ids": np.array([text.ids for text in tokens]),
            "attention_mask": np.array([text.attention_mask for text in tokens]),
            "token_type_ids": np.array([text.type_ids for text in tokens]),
        }
        (expected,) = onnxruntime_outputs(model, inputs).values()
        assert relative_error(program.run(inputs)["last_hidden_state"], expected) < 1e-4


@fast_targets
def test_resnet50_matches_onnxruntime(target):
    model, inputs = trained_models.resnet50(), {"image": trained_models.photographs()[:2]}
    logits = np.asarray(ingot.compile(model, target).run(inputs)["logits"])
    assert relative_error(logits, onnxruntime_outputs(model, inputs)["logits"]) < 1e-4
    assert logits[0].argmax() in CATS
    assert logits[1].argmax() == ESPRESSO


@fast_targets
@pytest.mark.parametrize(
    "shapes", [None, {"batch": len(trained_models.PHOTOGRAPHS)}], ids=["symbolic", "fixed"]
)
def test_resnet18_in_fp16_labels_photographs_as_onnxruntime_does(target, shapes):
    model, inputs = trained_models.resnet18(), {"image": trained_models.photographs()}
    logits = np.asarray(ingot.compile(model, target, precision="fp16", shapes=shapes).run(inputs)["logits"])
    expected = onnxruntime_outputs(model, inputs)["logits"]
    assert logits.argmax(1).tolist() == expected.argmax(1).tolist()
    assert relative_error(logits, expected) < 3e-3
    assert logits[0].argmax() in CATS
    assert logits[1].argmax() == ESPRESSO


@fast_targets
def test_bert_and_resnet50_pad_to_a_bucket(target):
    ids = np.random.default_rng(0).integers(1000, 30000, (3, 9))
    text = {"input_ids": ids, "attention_mask": np.tri(3, 9, 5, np.int64), "token_type_ids": 0 * ids}
    images = {"image": trained_models.photographs()[:3]}
    for model, inputs in ((trained_models.minilm(), text), (trained_models.resnet50(), images)):
        program = ingot.compile(model, target, batch_buckets=[4])
        (output,), (expected,) = program.run(inputs).values(), onnxruntime_outputs(model, inputs).values()
        assert relative_error(output, expected) < 1e-4
        assert program.stats()["padded"] == 1
