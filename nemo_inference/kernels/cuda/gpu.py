"""What the kernels need to know of a GPU, and how they are launched on it."""

from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@dataclass(frozen=True)
class Gpu:
    capability: int  # 90 for sm_90
    processors: int
    shared_bytes: int  # the most that one program may have
    chains: bool  # a kernel may be launched while the one before it still runs
    one_tile_shape: bool = False  # its tensor-core instructions do not round alike, so every step uses the same

    @classmethod
    def of(cls, device: torch.device) -> "Gpu":
        found: Any = torch.cuda.get_device_properties(device)
        capability = 10 * found.major + found.minor
        return cls(capability, found.multi_processor_count, found.shared_memory_per_block_optin, capability >= 90)

    def stages(self, wanted: int, stage_bytes: int, other_bytes: int = 0) -> int:
        """How many of a loop's loads can be under way at once. It changes no result."""
        return max(1, min(wanted, (self.shared_bytes - other_bytes - 1024) // stage_bytes))

    def launch(self, kernel: Any, programs: int, *arguments: object, **options: object) -> None:
        # Where the compiler fuses a product with a sum differs from tile to tile, and so would the bits.
        options |= {"CHAINED": self.chains, "launch_pdl": self.chains, "enable_fp_fusion": False}
        try:
            kernel[(programs,)](*arguments, **options)
        except Exception as error:
            error.add_note(f"in {kernel.fn.__name__}")
            raise


@triton.jit
def take_turn(CHAINED: tl.constexpr) -> None:
    """Every kernel calls this before it touches memory: wait for the last kernel, and let the next one load."""
    if CHAINED:
        gdc_wait()
        gdc_launch_dependents()
