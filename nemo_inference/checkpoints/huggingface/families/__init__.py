"""One module for each Hugging Face family, named after its `model_type`. A new file needs no registration."""

from importlib import import_module
from pkgutil import iter_modules

from nemo_inference.checkpoints.huggingface.family import Family

FAMILIES: dict[str, Family] = {it.name: import_module(f"{__name__}.{it.name}").FAMILY for it in iter_modules(__path__)}
