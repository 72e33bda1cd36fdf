"""What a Triton repository says of one model."""

from dataclasses import dataclass, field

from ingot.serve._kserve.tensors import Array


@dataclass(frozen=True)
class TensorConfig:
    datatype: str
    shape: tuple[int, ...]
    """As clients see it, with any batch axis. -1 is any size."""
    model_shape: tuple[int, ...] | None = None
    """As the model sees it, if that differs."""
    labels: tuple[str, ...] = ()


@dataclass(frozen=True)
class Control:
    """An input that the server fills for each request of a sequence."""

    kind: str
    """START, END, READY or CORRID."""
    values: Array
    """For false and for true. Of CORRID's, only the type counts."""


@dataclass
class Config:
    """What is None is left to the server's Settings."""

    max_batch_size: int | None = None
    """A limit on requests too. With 0, the model has no batch axis."""
    max_queue_delay: float | None = None
    preferred_batch_sizes: list[int] = field(default_factory=list)
    max_queue_size: int | None = None
    max_queue_time: float | None = None
    workers: int | None = None
    inputs: dict[str, TensorConfig] = field(default_factory=dict)
    outputs: dict[str, TensorConfig] = field(default_factory=dict)
    """If there are any, no others are served."""
    has_sequences: bool = False
    sequence_timeout: float | None = None
    controls: dict[str, Control] = field(default_factory=dict)
    first_values: dict[str, Array] = field(default_factory=dict)
    samples: list[dict[str, Array]] = field(default_factory=list)
    options: list[list[str]] = field(default_factory=list)
    """As in Flags."""
