"""Shows where one step of generation spends its time on a CUDA GPU, kernel by kernel.

    python bench/generation_timeline.py CHECKPOINT PRECISION [SEQUENCES ...]

Each number of sequences decodes after prompts of 1024 tokens; 0 stands for one such prompt itself. Kernels
overlap, so each is charged the time from the end of the one before it to its own end. In a layer, the number
in brackets is how long before that it had started. Layers that run the same kernels are averaged.
"""

import itertools
import random
import statistics
import sys
from dataclasses import dataclass

import torch

import ingot

PROMPT = 1024


@dataclass
class Kernel:
    name: str
    #: Microseconds past the end of the kernel before it, and how long before that end it had started.
    cost: float
    lead: float


def trace(llm: ingot.LLM, sequences: int, prompt: int = PROMPT, tokens: int = 40) -> list[Kernel]:
    def generate() -> None:
        prompts = [random.choices(range(1000), k=prompt) for _ in range(max(sequences, 1))]
        llm.generate(
            prompts, max_tokens=tokens if sequences else 1, temperature=0.7, top_p=0.9, ignore_eos=True
        )

    generate()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        generate()
    events = [event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    spans = sorted((event.time_range.end, event.time_range.start, event.name) for event in events)
    return [
        Kernel(name.removeprefix("ingot_")[:28], end - before[0], before[0] - start)
        for before, (end, start, name) in itertools.pairwise(spans)
    ]


def steps_of(kernels: list[Kernel]) -> list[list[Kernel]]:
    """A step ends by copying its tokens to the host."""
    steps: list[list[Kernel]] = [[]]
    for kernel in kernels:
        steps[-1].append(kernel)
        if "DtoH" in kernel.name:
            steps.append([])
    return steps[:-1]


def report(step: list[Kernel]) -> None:
    names = [kernel.name for kernel in step]
    marks = [
        i for i, name in enumerate(names) if name.startswith("paged") and not names[i - 1].startswith("paged")
    ]
    period = marks[-1] - marks[-2]
    layers = [
        step[mark - period : mark]
        for mark in marks[1:]
        if names[mark - period : mark] == names[marks[-2] : marks[-1]]
    ]
    layer = [
        Kernel(same[0].name, statistics.mean(k.cost for k in same), statistics.mean(k.lead for k in same))
        for same in zip(*layers, strict=True)
    ]
    print(f"  step: {sum(kernel.cost for kernel in step):.1f} us in {len(step)} kernels")
    for title, part in (("start", step[: marks[0]]), ("layer", layer), ("end", step[marks[-1] :])):
        items = ", ".join(
            f"{k.name} {k.cost:.1f}" + (f" ({k.lead:.0f})" if part is layer else "") for k in part
        )
        print(f"  {title}, {sum(kernel.cost for kernel in part):.1f} us: {items}", flush=True)


def main(checkpoint: str, precision: str, *batches: str) -> None:
    llm = ingot.LLM(checkpoint, target="cuda", precision=precision)
    for sequences in map(int, batches or ("1", "32", "0")):
        print(f"{sequences} sequences" if sequences else "a prompt")
        steps = steps_of(trace(llm, sequences))
        # A few prompts fit each step, so all sequences are decoding just past the middle.
        report(steps[len(steps) * 3 // 5])


if __name__ == "__main__":
    main(*sys.argv[1:])
