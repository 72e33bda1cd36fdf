"""What the tests of the PyTorch backend share. Importing this skips a module where PyTorch is absent."""

import pytest

import ingot

torch = pytest.importorskip("torch", reason="PyTorch is not installed")
nn = torch.nn

on_devices = pytest.mark.parametrize("target", ["cpu", "cuda"], indirect=True)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False


def compiled(function, *, dynamic=False, fullgraph=True, backend="ingot", **options):
    """With no graph break and no fallback, so that a right answer can only have come from Ingot."""
    options = {"fallback": False, "tune": "none"} | options
    return torch.compile(function, backend=backend, dynamic=dynamic, fullgraph=fullgraph, options=options)


def error_of(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(inplace=True))
        self.neck, self.head = nn.Conv2d(16, 16, 3), nn.Linear(16, 8)
        self.eval()

    def forward(self, x):
        features = self.neck(self.body(x))
        return features, self.head(features.mean((2, 3)))


def image(device="cpu", batch=2, side=8):
    return torch.randn(batch, 3, side, side + 2, device=device)


@pytest.fixture(name="compilations")
def recorded_compilations(monkeypatch):
    """The programs that Ingot has compiled during the test."""
    programs, original = [], ingot.compile

    def recording(*args, **kwargs):
        programs.append(original(*args, **kwargs))
        return programs[-1]

    ingot.torch  # noqa: B018  It reads the signature.
    monkeypatch.setattr(ingot, "compile", recording)
    return programs
