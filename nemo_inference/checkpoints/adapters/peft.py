"""Reads a LoRA adapter that the peft library saved."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nemo_inference.architecture import Architecture
from nemo_inference.checkpoints import names
from nemo_inference.checkpoints.adapters.terms import Adapter, Placed, StoredTerm, indices, joined
from nemo_inference.checkpoints.checkpoint import Checkpoint
from nemo_inference.checkpoints.huggingface.families import llama
from nemo_inference.checkpoints.huggingface.family import Family, StoredModule
from nemo_inference.checkpoints.huggingface.files import file_entries
from nemo_inference.checkpoints.layout import Slot, slots
from nemo_inference.errors import StartupError
from nemo_inference.storage.documents import read_json
from nemo_inference.storage.files import Span, explained
from nemo_inference.storage.quantized import plain

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors", "adapter_model.bin"

_PREFIX = "base_model.model."
_WRAPPERS = re.compile(r"^((model|language_model)\.)*")
_DOWN, _UP, _BASE = ".lora_A.weight", ".lora_B.weight", ".base_layer"
_UNSUPPORTED = {  # each makes the layer more than a low-rank term on the stored base, unless it is null, false or empty
    "use_dora": "DoRA",
    "modules_to_save": "saved modules",
    "trainable_token_indices": "trained tokens",
    "lora_bias": "a bias in the adapter",
    "layer_replication": "repeated layers",
    "alora_invocation_tokens": "activated LoRA",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "block-diagonal LoRA",
    "arrow_config": "Arrow routing",
    "kasa_config": "KaSA",
}
_CHANGES_BASE = "pissa", "olora", "corda", "astra", "loftq", "lora_ga"  # values of init_lora_weights


def read_config(folder: Path) -> dict[str, Any]:
    config = read_json(Span.of(folder / CONFIG))
    if (kind := config.get("peft_type")) != "LORA":
        raise StartupError(f"the peft_type {kind!r:.80} is not supported; only 'LORA' is")
    for key, meaning in _UNSUPPORTED.items():
        if config.get(key):
            raise StartupError(f"{key} ({meaning}) is not supported; merge the adapter into its base model first")
    if config.get("bias") not in (None, "none"):
        raise StartupError("bias (trained biases) is not supported; merge the adapter into its base model first")
    if str(start := config.get("init_lora_weights")).lower().startswith(_CHANGES_BASE):
        problem = f"init_lora_weights {start!r:.80} changes the base model's weights"
        raise StartupError(f"{problem}; merge the adapter, or have peft convert it to plain LoRA")
    return config


def read_adapter(folder: Path, base: Checkpoint) -> Adapter:
    """A base that is not a Hugging Face model takes Llama's names."""
    family, shape = base.family or llama.FAMILY, base.architecture
    stored = _StoredTerms(read_config(folder), _read_tensors(folder), family)
    variants = family, replace(family, modules={**family.modules, **family.stacked})
    adapter = {}
    for slot in slots(replace(shape, tied_embeddings=False)):
        if len(slot.columns) == 1 and slot.module not in (names.WORDS, names.POSITIONS):
            found = ([*_placed(stored, variant.sources(slot), slot, shape)] for variant in variants)
            if parts := next(filter(None, found), None):
                adapter[names.module_of(slot.name)] = joined(slot, parts)
    for module in names.WORDS, names.OUTPUT:
        _check_copy(stored, str(family.modules[module][0]), base, names.WORDS if shape.tied_embeddings else module)
    if unused := stored.unused():
        raise StartupError(f"it holds {unused[0]}, which is not LoRA on a linear layer of this model")
    return adapter


def _read_tensors(folder: Path) -> dict[str, Tensor]:
    if not (files := [folder / name for name in WEIGHTS if (folder / name).exists()]):
        raise StartupError(f"it holds neither {' nor '.join(WEIGHTS)}")
    return {entry.name.removeprefix(_PREFIX): entry.read() for entry in file_entries(files[0])}


class _StoredTerms:
    """Finds tensors by their names after the family's `base`, and remembers which were asked for."""

    def __init__(self, config: Mapping[str, Any], tensors: Mapping[str, Tensor], family: Family) -> None:
        self._config, self._tensors, self._used = config, tensors, set[str]()
        self._names = {_WRAPPERS.sub("", name.removeprefix(family.base)): name for name in tensors}

    def unused(self) -> list[str]:
        return sorted(self._tensors.keys() - self._used)

    def take(self, name: str) -> Tensor | None:
        if name not in self._names:
            return None
        self._used.add(self._names[name])
        return self._tensors[self._names[name]]

    def term(self, module: str) -> StoredTerm | None:
        if (down := self.take(module + _DOWN)) is None:
            return None
        name = self._names[module + _DOWN].removesuffix(_DOWN)
        if (up := self.take(module + _UP)) is None:
            raise StartupError(f"it lacks {name}{_UP}")
        return StoredTerm(name, down, up, self._scale(down.shape[0] if down.dim() else 0, name, name + ".weight"))

    def expert(self, parameter: str, expert: int, experts: int, shape: tuple[int, ...]) -> StoredTerm | None:
        """One expert's part of a term on a stack of experts. peft nests one wrapper around the stack's module for
        each parameter that it adapts, and does not store which is whose, so the shapes must tell."""
        module, _, own = parameter.rpartition(".")
        for wrapper in (module, module + _BASE)[:: 1 if own == "down_proj" else -1]:
            if not {wrapper + _DOWN, wrapper + _UP} <= self._names.keys():
                continue
            down, up = (self._tensors[self._names[wrapper + ending]] for ending in (_DOWN, _UP))
            if StoredTerm(wrapper, down, up, 1).fits(*shape) and len(down) % experts == 0:
                self.take(wrapper + _DOWN), self.take(wrapper + _UP)
                name = f"{self._names[wrapper + _DOWN].removesuffix(_DOWN).removesuffix(_BASE)}.{own}"
                scale = self._scale(len(down) // experts, name)
                return StoredTerm(name, down.chunk(experts)[expert], up[:, expert::experts], scale)
        return None

    def _scale(self, rank: int, *spellings: str) -> float:
        """The rank is the tensors' own, so `rank_pattern` is not needed."""
        with explained(f"cannot use lora_alpha or alpha_pattern in {CONFIG}"):
            patterns = (self._config.get("alpha_pattern") or {}).items()
            matching = (it for key, it in patterns if any(re.match(rf"(.*\.)?({key})$", name) for name in spellings))
            alpha = float(next(matching, self._config.get("lora_alpha", 8)))
        return float(alpha / max(1, rank) ** (0.5 if self._config.get("use_rslora") else 1))


def _placed(stored: _StoredTerms, sources: list[StoredModule], slot: Slot, shape: Architecture) -> Iterator[Placed]:
    inputs = slot.columns[0]
    for source, outputs, theirs, ours in _row_maps(sources, slot):
        if slot.expert is None or "{}" in source.name:
            term = stored.term(source.name.format(slot.expert).removesuffix(".weight"))
        else:
            experts = shape.layers[slot.layer or 0].experts
            assert experts
            term = stored.expert(source.name, slot.expert, experts.num_experts, (outputs, inputs))
        if term and slot.module == names.OUTPUT and term.up.dim():  # without the rows that pad the vocabulary
            term = term._replace(up=term.up[:outputs])
        if term:
            yield Placed(term.checked(outputs, inputs), theirs, ours)


def _row_maps(sources: list[StoredModule], slot: Slot) -> Iterator[tuple[StoredModule, int, Tensor, Tensor]]:
    """For each of the slot's parts: its stored module, all that module's rows, and the part's rows there and here."""
    rows, is_one_module = slot.shape[0], len(sources) == 1 and not sources[0].parts
    for part, size in enumerate(slot.parts):
        source, ours = sources[0 if is_one_module else part], indices(slot.rows_of(part))
        if not is_one_module:
            layout = slot._replace(parts=source.parts or (size,), groups=source.groups)
            yield source, layout.shape[0], indices(layout.rows_of(source.part)), ours
        elif source.order == "alternating":
            yield source, rows, torch.arange(part, rows, len(slot.parts)), ours
        else:
            layout = slot if source.order == "grouped" else slot._replace(groups=1)
            yield source, rows, indices(layout.rows_of(part)), ours


def _check_copy(stored: _StoredTerms, theirs: str, base: Checkpoint, ours: str) -> None:
    """Beside a term on the output layer, peft saves that layer and the embedding. They must be the base's own."""
    for name in theirs + _BASE + ".weight", theirs + ".weight":
        if (copy := stored.take(name)) is None:
            continue
        own = plain(base.tensors[ours + ".weight"].read(slice(0, base.architecture.vocab_size))).float()
        rounding = 0.25 if base.quantization else 0.005  # of 4 bits, or of bfloat16
        if copy[: len(own)].shape != own.shape or not (copy[: len(own)] - own).norm() <= rounding * own.norm():
            raise StartupError(f"its {name} is not the base model's, and saved modules are not supported")
