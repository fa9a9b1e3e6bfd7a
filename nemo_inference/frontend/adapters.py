"""Loads and unloads LoRA adapters while a model serves."""

import secrets

from nemo_inference.adapter import LONGEST_NAME, LoadAdapter, UnloadAdapter, adapter_id
from nemo_inference.errors import InvalidRequestError, UnknownModelError
from nemo_inference.frontend.frontend import Frontend


def load_adapter(frontend: Frontend, name: str, path: str) -> None:
    """Every rank reads the files itself."""
    if not 0 < len(name) <= LONGEST_NAME:
        raise InvalidRequestError("lora_name", f"it must have 1 to {LONGEST_NAME} characters")
    if name == frontend.name or name in frontend.adapters:
        raise InvalidRequestError("lora_name", f"the name {name} is taken")
    id = adapter_id(name, secrets.token_hex(8))
    if len(set(frontend.engine.commands.run(LoadAdapter(id, path)))) > 1:
        frontend.engine.commands.run(UnloadAdapter(id))
        raise InvalidRequestError("lora_path", f"the ranks found different adapters at {path}")


def unload_adapter(frontend: Frontend, name: str) -> None:
    """It waits for the queries that were accepted before it."""
    if (id := frontend.adapters.get(name)) is None:
        raise UnknownModelError("lora_name", f"no adapter is named {name:.{LONGEST_NAME}}")
    frontend.engine.commands.run(UnloadAdapter(id))
