"""The layers between a transformer's or a diffusion model's products, and a whole pipeline."""

import pytest

from torch_support import compiled, error_of, fresh_compiler, nn, on_devices, recorded_compilations, torch  # noqa: F401

on_gpus = pytest.mark.parametrize("target", ["sim", "cuda"], indirect=True)


def by_halves(x, angles):
    first, second = x.chunk(2, -1)
    return x * angles.cos().tile(2) + torch.cat([-second, first], -1) * angles.sin().tile(2)


def by_pairs(x, angles):
    even, odd = x.unflatten(-1, (-1, 2)).unbind(-1)
    angles = angles.repeat_interleave(2, -1)
    return x * angles.cos() + torch.stack([-odd, even], -1).flatten(-2) * angles.sin()


def by_strides(x, angles):
    even, odd, cos, sin = x[..., ::2], x[..., 1::2], angles.cos(), angles.sin()
    return torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1).flatten(-2)


def by_writes(x, angles):
    even, odd, cos, sin, y = x[..., ::2], x[..., 1::2], angles.cos(), angles.sin(), torch.empty_like(x)
    y[..., ::2] = even * cos - odd * sin
    y[..., 1::2] = odd * cos + even * sin
    return y


class Heads(nn.Module):
    """Two sequences, each projected and normalised, and then joined and rotated."""

    def __init__(self, rotate, has_norm):
        super().__init__()
        self.rotate, self.project = rotate, nn.ModuleList(nn.Linear(24, 48) for _ in range(2))
        self.norm = nn.RMSNorm(16) if has_norm else nn.Identity()
        for weight in self.norm.parameters():
            nn.init.normal_(weight)

    def forward(self, text, image, angles):
        parts = self.project[0](text), self.project[1](image)
        heads = torch.cat([self.norm(x.unflatten(-1, (3, 16))) for x in parts], 1)
        return self.rotate(heads.transpose(1, 2), angles), self.rotate(heads, angles[:, None])


@on_gpus
@pytest.mark.parametrize(
    ("rotate", "has_norm"), [(by_halves, True), (by_pairs, True), (by_strides, False), (by_writes, True)]
)
def test_rotations_match_eager(rotate, has_norm, target, tmp_path):
    model, inputs = Heads(rotate, has_norm), (torch.randn(2, 3, 24), torch.randn(2, 4, 24), torch.randn(7, 8))
    with torch.no_grad():
        results = compiled(model, target=target, precision="fp16", dump=tmp_path)(*inputs)
        for actual, expected in zip(results, model(*inputs), strict=True):
            assert error_of(actual, expected) < 2e-3
    (graph,) = tmp_path.rglob("pass*_rotations.txt")
    assert "select" in graph.read_text() and "scatter" not in graph.read_text().replace("slice_scatter", "")


def tiny_pipeline(device):
    diffusers, transformers = pytest.importorskip("diffusers"), pytest.importorskip("transformers")
    sizes = {"block_out_channels": (16, 32), "norm_num_groups": 4, "layers_per_block": 1}
    unet = diffusers.UNet2DConditionModel(
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=32,
        attention_head_dim=2,
        **sizes,
    )
    vae = diffusers.AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 2, up_block_types=("UpDecoderBlock2D",) * 2, **sizes
    )
    words = ["<|startoftext|>", "<|endoftext|>", *"abc", *(letter + "</w>" for letter in "abc")]
    tokenizer = transformers.CLIPTokenizer(
        vocab={word: i for i, word in enumerate(words)}, merges=[], model_max_length=8
    )
    config = transformers.CLIPTextConfig(
        vocab_size=8, hidden_size=32, intermediate_size=48, num_hidden_layers=1, num_attention_heads=2
    )
    scheduler = diffusers.DDIMScheduler(clip_sample=False, steps_offset=1)
    encoder = transformers.CLIPTextModel(config).eval()
    pipeline = diffusers.StableDiffusionPipeline(
        vae.eval(), encoder, tokenizer, unet.eval(), scheduler, None, None, requires_safety_checker=False
    )
    pipeline.set_progress_bar_config(disable=True)
    return pipeline.to(device)


def add_low_rank_update(unet):
    """What fusing a LoRA does."""
    for name, weight in unet.named_parameters():
        if name.endswith(("to_q.weight", "to_v.weight")):
            up, down = (
                torch.randn(size, 2, generator=torch.Generator().manual_seed(size)) for size in weight.shape
            )
            weight.data = weight.data + 0.1 * (up @ down.T).to(weight)


@pytest.mark.slow
@on_devices
def test_a_pipeline_gives_eager_images_and_compiles_no_kernel_twice(
    target, tmp_path, monkeypatch, compilations
):
    monkeypatch.setenv("INGOT_CACHE_DIR", str(tmp_path))
    eager = tiny_pipeline(target)
    torch.manual_seed(0)
    pipeline = tiny_pipeline(target)
    for module in (pipeline.text_encoder, pipeline.unet, pipeline.vae.decoder):
        module.compile(backend="ingot", dynamic=False, options={"fallback": False, "tune": "none"})

    def compare(side):
        settings = {"height": side, "width": 16, "num_inference_steps": 2, "output_type": "pt"}
        actual, expected = (
            p("a b cab", generator=torch.Generator().manual_seed(1), **settings).images
            for p in (pipeline, eager)
        )
        assert error_of(actual, expected) < 1e-4
        assert sum(program.stats()["kernels_compiled"] for program in compilations) <= len(kernels())
        return expected

    def kernels():
        """One that is compiled again gets a new file."""
        return {(path, path.stat().st_mtime_ns) for path in tmp_path.glob("kernels/*")}

    plain = compare(16)
    first = kernels()
    compare(24)
    known = kernels()
    assert first <= known
    assert bool(known) == (target == "cuda")
    for p in (pipeline, eager):
        add_low_rank_update(p.unet)
    assert error_of(compare(16), plain) > 1e-2
    assert kernels() == known
