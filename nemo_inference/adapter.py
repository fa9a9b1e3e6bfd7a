"""LoRA adapters as the front end and the ranks name them, and the commands that change their set."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from nemo_inference.command import Command, ModelState
from nemo_inference.errors import StartupError
from nemo_inference.settings import Settings

OWN_ADAPTER = "="  # the id of an adapter that is given as MODEL
LONGEST_NAME = 256


class AdapterSource(NamedTuple):
    path: str
    revision: str | None = None


def adapter_id(name: str, load: str = "") -> str:
    """What a query carries, and its block hashes cover. `load` tells apart the adapters that one name has had."""
    return f"{name}={load}"


def adapter_name(id: str) -> str:
    return id.rpartition("=")[0]


def named_adapters(settings: Settings) -> dict[str, AdapterSource]:
    """Those of --lora, by id."""
    sources = {}
    for name, _, path in (entry.partition("=") for entry in settings.lora):
        if not (name and path and len(name) <= LONGEST_NAME):
            raise StartupError(f"--lora takes NAME=PATH, with a name of at most {LONGEST_NAME} characters")
        if adapter_id(name) in sources or name == (settings.served_model_name or settings.model):
            raise StartupError(f"--lora: the name {name} is taken")
        sources[adapter_id(name)] = AdapterSource(path)
    return sources


@dataclass(frozen=True)
class LoadAdapter(Command):
    id: str
    path: str

    def after(self, state: ModelState) -> ModelState:
        return state._replace(adapters={**state.adapters, adapter_name(self.id): self.id})


@dataclass(frozen=True)
class UnloadAdapter(Command):
    id: str

    drains: ClassVar[bool] = True  # so no running query loses its adapter

    def after(self, state: ModelState) -> ModelState:
        return state._replace(adapters={**state.adapters, adapter_name(self.id): None})

    def recorded(self, history: list[Command]) -> list[Command]:
        kept = [it for it in history if not (isinstance(it, LoadAdapter) and it.id == self.id)]
        return kept if len(kept) < len(history) else [*history, self]
