"""Trained networks of several kinds match ONNX Runtime on real inputs, with symbolic sizes left free."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest

import ingot
import trained_architectures as models
from small_models import onnxruntime_outputs, relative_error
from trained_models import PHOTOGRAPHS, photographs

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("target", ["cpu", "cuda"], indirect=True)]
each_exporter = pytest.mark.parametrize("exporter", models.EXPORTERS)

CAT_IN_COCO = 17
CUP_IN_COCO = 47
CATS_IN_IMAGENET = range(281, 286)
ESPRESSO_IN_IMAGENET = 967
SENTENCES = {
    "the cat is sleeping in the garden": "ðə kˈæt ɪz slˈiːpɪŋ ɪnðə ɡˈɑːɹdən.",  # noqa: RUF001
    "good morning": "ɡˈʊd mˈɔːɹnɪŋ.",  # noqa: RUF001
}


class Checked:
    """Runs a model in both engines, and returns Ingot's outputs if they agree."""

    def __init__(self, path, target, tolerance=1e-4, **options):
        self.program = ingot.compile(path, target, **options)
        self.session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        self.tolerance = tolerance

    def __call__(self, **inputs):
        outputs = [np.asarray(output) for output in self.program.run(inputs).values()]
        for output, expected in zip(outputs, self.session.run(None, inputs), strict=True):
            assert output.shape == expected.shape
            assert relative_error(output, expected) < self.tolerance
        return outputs

    def lowerings(self):
        return self.program.stats()["lowerings"]


def tokenizer(path):
    return pytest.importorskip("tokenizers").Tokenizer.from_file(str(path()))


@each_exporter
def test_gpt2_generates_text_with_a_cache(exporter, target):
    words, model = tokenizer(models.gpt2_tokenizer), Checked(models.gpt2(exporter), target)
    text = words.encode("One, two, three, four,").ids
    cache = [np.zeros((1, 12, 0, 64), np.float32)] * len(models.GPT2_CACHE)
    for _ in range(8):
        past = cache[0].shape[2]
        logits, *cache = model(
            tokens=np.array([text[past:]]),
            mask=np.ones((1, len(text)), np.int64),
            positions=np.arange(past, len(text))[None],
            **{f"past_{name}": tensor for name, tensor in zip(models.GPT2_CACHE, cache, strict=True)},
        )
        text.append(int(logits[0, -1].argmax()))
    assert words.decode(text) == "One, two, three, four, five, six, seven, eight,"
    assert model.lowerings() <= 3


def voice_inputs(phonemes):
    numbers = json.loads(models.voice_settings().read_text())["phoneme_id_map"]
    ids = [number for symbol in "_".join(f"^{phonemes}$") for number in numbers[symbol]]
    noise, slowness, duration_noise = 0, 1.1, 0
    return {
        "input": np.array([ids]),
        "input_lengths": np.array([len(ids)]),
        "scales": np.array([noise, slowness, duration_noise], np.float32),
    }


def test_a_piper_voice_without_noise(target):
    model = Checked(models.voice(), target)
    runs = [(model(**voice_inputs(phonemes))[0].size, model.lowerings()) for phonemes in SENTENCES.values()]
    lengths, lowerings = map(set, zip(*runs, strict=True))
    assert len(lengths) == len(SENTENCES)
    assert len(lowerings) == 1, "the first sentence's plan should serve the others"


def spoken_features(phonemes):
    """What Whisper takes, for the piper voice as ONNX Runtime renders it."""
    transformers, signal = pytest.importorskip("transformers"), pytest.importorskip("scipy.signal")
    (audio,) = onnxruntime.InferenceSession(models.voice()).run(None, voice_inputs(phonemes))
    resampled = signal.resample_poly(audio.ravel(), 16000, 22050)
    return transformers.WhisperFeatureExtractor()(
        resampled, sampling_rate=16000, return_tensors="np"
    ).input_features


@each_exporter
def test_whisper_transcribes_speech(exporter, target):
    words, model = tokenizer(models.whisper_tokenizer), Checked(models.whisper(exporter), target)
    prompt = [
        words.token_to_id(f"<|{name}|>") for name in ("startoftranscript", "en", "transcribe", "notimestamps")
    ]
    features = np.concatenate([spoken_features(phonemes) for phonemes in SENTENCES.values()])
    tokens = np.array([prompt] * len(SENTENCES))
    for _ in range(3):
        (logits,) = model(features=features, tokens=tokens)
        tokens = np.column_stack([tokens, logits[:, -1].argmax(-1)])
    heard = [words.decode(row).lower().replace(",", "").strip(" .!") for row in tokens.tolist()]
    assert heard == ["the cat is", "good morning"]
    assert model.lowerings() <= 2


@each_exporter
def test_detr_finds_objects_in_images_of_any_size(exporter, target):
    model = Checked(models.detr(exporter), target)
    cat, coffee = (photographs()[PHOTOGRAPHS.index(name)] for name in ("chelsea", "coffee"))
    for images, label in (
        (np.stack([cat, coffee]), CAT_IN_COCO),
        (coffee[None, :, 3:, 30:].repeat(2, 2).repeat(2, 3), CUP_IN_COCO),
    ):
        logits, _ = model(image=images)
        assert label in logits[0].argmax(-1)


@each_exporter
def test_vit_labels_photographs(exporter, target):
    model = Checked(models.vit(exporter), target)
    assert model(image=photographs()[:1])[0].argmax() in CATS_IN_IMAGENET
    assert model(image=photographs()[1:4])[0][0].argmax() == ESPRESSO_IN_IMAGENET
    assert model.lowerings() <= 2


def test_flan_t5_in_fp16_needs_no_samples(target):
    """Its residual stream passes 65504."""
    words = tokenizer(models.flan_t5_tokenizer)
    model = Checked(models.flan_t5_encoder(), target, tolerance=3e-3, precision="fp16")
    for text in ("Translate to German: My name is Arthur.", "An ingot is a piece of metal. What is it for?"):
        model(tokens=np.array([words.encode(text).ids]))
    assert model.program.stats()["repeats"] == 1


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_kokoro_needs_no_samples(precision, target):
    """Kokoro takes the phases of bins that hold only rounding noise, so that ONNX Runtime's own waveform
    changes by half when the style does by 1e-6. It is therefore given Ingot's phases."""
    letters = json.loads(models.kokoro_tokenizer().read_text())["model"]["vocab"]
    inputs = {
        "input_ids": np.array([[0, *(letters[letter] for letter in SENTENCES["good morning"]), 0]]),
        "style": np.random.default_rng(0).normal(0, 0.1, (1, 256)).astype(np.float32),
        "speed": np.ones(1, np.float32),
    }
    model, phases = onnx.load(models.kokoro()), "/decoder/decoder/generator/Where_1_output_0"
    program = ingot.compile(model, target, precision=precision, outputs=["waveform", phases])
    waveform, its_phases = map(np.asarray, program.run(inputs).values())
    for node in model.graph.node:
        node.input[:] = ["phases" if name == phases else name for name in node.input]
    model.graph.input.append(onnx.helper.make_tensor_value_info("phases", onnx.TensorProto.FLOAT, None))
    expected = onnxruntime_outputs(model, inputs | {"phases": its_phases})["waveform"]
    assert relative_error(waveform, expected) < 1e-2
