"""NeMo's Python names, over our engine. Those in `__all__` are public; the modules beside this one are not."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nemo_inference.compat.calls import LengthParam, OutputType, SamplingParam
    from nemo_inference.compat.model import MegatronGPTModel, MegatronServer, NLPSaveRestoreConnector, generate
    from nemo_inference.compat.trainer import CustomProgressBar, NLPDDPStrategy

__all__ = [
    "CustomProgressBar",
    "LengthParam",
    "MegatronGPTModel",
    "MegatronServer",
    "NLPDDPStrategy",
    "NLPSaveRestoreConnector",
    "OutputType",
    "SamplingParam",
    "generate",
]


def __getattr__(name: str) -> Any:
    """Imported when first used, so that the script can check its arguments before torch's seconds."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    modules = (importlib.import_module(f"{__name__}.{module}") for module in ("calls", "trainer", "model"))
    return next(getattr(module, name) for module in modules if hasattr(module, name))
