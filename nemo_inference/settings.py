"""How a model is loaded and batched, with the defaults."""

from dataclasses import dataclass
from enum import StrEnum

from nemo_inference.errors import StartupError
from nemo_inference.parallel import Layout

LONGEST_TIMEOUT = 86_400

_RANGES = {
    "tensor_parallel": (1, 4096),
    "pipeline_parallel": (1, 4096),
    "data_parallel": (1, 4096),
    "join_timeout": (1, LONGEST_TIMEOUT),
    "rank_timeout": (1, LONGEST_TIMEOUT),
    "threads": (1, 1024),
    "max_batch_size": (1, 4096),
    "batch_wait_ms": (0, 60_000),
    "max_queue": (0, 65_536),
    "max_model_len": (2, 1 << 30),
    "kv_cache_tokens": (1, 10**15),
}


class DType(StrEnum):
    AUTO = "auto"
    FLOAT32 = "float32"
    BFLOAT16 = "bfloat16"
    FLOAT16 = "float16"


class Quantize(StrEnum):
    NONE = "none"
    INT8 = "int8"
    INT4 = "int4"
    FP8 = "fp8"


class KernelChoice(StrEnum):
    AUTO = "auto"
    TORCH = "torch"
    TRITON = "triton"
    CPU = "cpu"
    PORTABLE = "portable"
    AVX2 = "avx2"
    AVX512 = "avx512"
    AVX512_BF16 = "avx512_bf16"


@dataclass(frozen=True)
class Settings:
    """Each field but `nodes` has the name of its option."""

    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer: str | None = None
    served_model_name: str | None = None
    chat_template: str | None = None
    dtype: DType = DType.AUTO
    kernels: KernelChoice = KernelChoice.AUTO
    quantize: Quantize = Quantize.NONE
    tensor_parallel: int = 1
    pipeline_parallel: int = 1
    data_parallel: int = 1
    expert_parallel: bool = False
    tp_invariant: bool = False
    nodes: int = 1  # for Lightning; torchrun and srun tell each rank its coordinates
    join_timeout: int = 300
    rank_timeout: int = 30
    threads: int | None = None
    max_batch_size: int = 256
    batch_wait_ms: float = 2.0
    max_queue: int = 1024
    kv_cache_tokens: int | None = None
    prefix_cache: bool = True
    speculation: bool = True
    gpu_memory_fraction: float | None = None
    random_weights: bool = False  # `model` names a built-in shape, or a model of which only config.json is needed
    revision: str | None = None
    max_model_len: int | None = None
    generation_config: bool = False
    separate_reasoning: bool = False
    lora: tuple[str, ...] = ()  # each is NAME=PATH
    draft_model: str | None = None

    def __post_init__(self) -> None:
        for name, (least, most) in _RANGES.items():
            if (value := getattr(self, name)) is not None and not least <= value <= most:
                raise StartupError(f"--{name.replace('_', '-')} must be from {least} to {most}")
        if self.gpu_memory_fraction is not None and not 0 < self.gpu_memory_fraction <= 1:
            raise StartupError("--gpu-memory-fraction must be above 0, and at most 1")
        if self.random_weights and self.tokenizer:
            raise StartupError("--tokenizer cannot go with --random-weights, which takes MODEL's or makes one up")
        if self.draft_model and not self.speculation:
            raise StartupError("--draft-model cannot go with --no-speculation")

    @property
    def layout(self) -> Layout:
        return Layout(self.tensor_parallel, self.pipeline_parallel, self.data_parallel)

    @property
    def step_timeout(self) -> int:
        return 10 * self.rank_timeout
