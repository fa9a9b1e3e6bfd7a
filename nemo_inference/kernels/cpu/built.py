"""The compiled module, if this install has one. No torch."""

import importlib
from types import ModuleType


def native_module() -> ModuleType | None:
    try:
        return importlib.import_module("nemo_inference.kernels.cpu._native")
    except ImportError:
        return None


def runnable_paths() -> list[str]:
    """The built paths that this processor can run, fastest first."""
    native = native_module()
    return [path for path, runs in native.paths().items() if runs] if native else []
