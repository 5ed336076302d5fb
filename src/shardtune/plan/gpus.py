"""Common GPUs. The rates are rounded from the makers' figures, and serve only to rank layouts."""

import re
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Gpu:
    gigabytes: int
    # The share of those that a program can allocate. Error correction takes a sixteenth of GDDR memory.
    usable: float
    # As in `sm_80`.
    capability: int
    teraflops: float
    # Gigabytes a second: from its own memory, and from the other GPUs of its node.
    bandwidth: float
    link: float

    @property
    def memory(self) -> int:
        return int(self.gigabytes * self.usable * 2**30)

    @property
    def has_bf16(self) -> bool:
        return self.capability >= 80


GPUS = {
    "V100": Gpu(16, 0.98, 70, 125, 900, 60),
    "T4": Gpu(16, 0.91, 75, 65, 320, 6),
    "A100": Gpu(40, 0.98, 80, 312, 1600, 200),
    "A10": Gpu(24, 0.91, 86, 125, 600, 10),
    "A10G": Gpu(24, 0.91, 86, 70, 600, 6),
    "A40": Gpu(48, 0.91, 86, 150, 700, 10),
    "A4000": Gpu(16, 0.97, 86, 77, 450, 10),
    "A5000": Gpu(24, 0.97, 86, 111, 770, 10),
    "A6000": Gpu(48, 0.97, 86, 155, 770, 10),
    "3090": Gpu(24, 0.97, 86, 71, 940, 10),
    "4090": Gpu(24, 0.97, 89, 165, 1000, 10),
    "L4": Gpu(24, 0.91, 89, 121, 300, 10),
    "L40S": Gpu(48, 0.91, 89, 362, 860, 10),
    "H100": Gpu(80, 0.98, 90, 990, 3350, 350),
    "H200": Gpu(141, 0.98, 90, 990, 4800, 350),
    "B200": Gpu(180, 0.98, 100, 2250, 8000, 700),
    "5090": Gpu(32, 0.97, 120, 210, 1800, 20),
}


def find_gpu(name: str) -> Gpu | None:
    """Return the GPU in a name such as `A100-80GB`, `rtx4090` or `Tesla V100-SXM2-32GB`."""
    words = re.findall(r"[A-Z0-9]+", name.upper().replace("RTX", " "))
    gpu = next((GPUS[word] for word in words if word in GPUS), None)
    size = next((match[1] for word in words if (match := re.fullmatch(r"([1-9]\d{0,3})GI?B?", word))), None)
    return replace(gpu, gigabytes=int(size)) if gpu and size else gpu


def typical_gpu(memory: int) -> Gpu:
    """Return a common GPU to stand for one of which only the memory is known."""
    return GPUS["A100" if memory > 32 * 2**30 else "3090"]
