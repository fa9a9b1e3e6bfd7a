"""The values of NeMo's keys that the script and the Python calls read alike. No torch."""

from nemo_inference.errors import StartupError
from nemo_inference.settings import DType

KERNEL_KEYWORDS = ("compute_attention_mask", "use_flash_attention")  # of `generate`; they changed no output

TENSOR = "tensor_model_parallel_size"
PIPELINE = "pipeline_model_parallel_size"
EXPERT = "expert_model_parallel_size"

_DTYPES = {"16": DType.FLOAT16, "bf16": DType.BFLOAT16, "32": DType.FLOAT32}


def dtype_of(key: str, precision: object) -> DType:
    if (dtype := _DTYPES.get(str(precision).removesuffix("-mixed").removesuffix("-true"))) is None:
        raise StartupError(f"{key}={precision} is not supported; use 16, bf16 or 32")
    return dtype


def check_size(key: str, size: object, devices: int) -> None:
    """Of a parallel size that the user chose. A negative one leaves the choice to us."""
    if size is None or (isinstance(size, int) and size < 0):
        return
    if key == TENSOR and size != devices:
        raise StartupError(f"{key}={size} must equal the trainer's devices, which are {devices}")
    if key == PIPELINE and size != 1:
        raise StartupError(f"{key}={size}: pipeline stages are not supported; use {TENSOR} instead")
    if key == EXPERT and size != 1:
        raise StartupError(f"{key}={size}: mixtures of experts are not supported")
