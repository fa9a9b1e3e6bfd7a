"""A job's stored fingerprint: what its answers depend on beside the requests, compared when the job resumes."""

from collections.abc import Mapping
from typing import Any, NamedTuple

_CONTEXT, _ENDS = "context length", "end tokens"
_ADAPTER = "adapter "  # before each name that `--lora` gave, which the job's remaining lines may need
_NEWER_KEY = "sampling defaults"  # as old as our reading of Llama 3.1's further end tokens from a NeMo checkpoint


class Fingerprint(NamedTuple):
    """Its keys are a stored format. A key that only one side has is not compared, so a release can add keys."""

    model: Mapping[str, Any]  # from `checkpoints.fingerprint`; a change refuses the job
    arithmetic: Mapping[str, Any]  # what decides rounding; a change gives a warning

    def refusal(self, now: "Fingerprint") -> str | None:
        changes = _changes(self.model, now.model)
        if _CONTEXT in changes and now.model[_CONTEXT] > self.model[_CONTEXT]:
            changes.remove(_CONTEXT)  # a release may allow a model more, as for linear rotary scaling
        if _ENDS in changes and _NEWER_KEY not in self.model and set(self.model[_ENDS]) < set(now.model[_ENDS]):
            changes.remove(_ENDS)
        changes += [name for name in self.model if name.startswith(_ADAPTER) and name not in now.model]
        if changes:
            return f"it was begun on another model, which differs in its {', '.join(changes)}"
        return None

    def warning(self, now: "Fingerprint") -> str | None:
        old, new = self.arithmetic, now.arithmetic
        if changes := [f"the {name} from {old[name]} to {new[name]}" for name in _changes(old, new)]:
            return f"the bits may differ from an uninterrupted run's, after a change of {', '.join(changes)}"
        return None


def _changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    return [name for name, value in old.items() if new.get(name, value) != value]
