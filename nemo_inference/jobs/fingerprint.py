"""All that an answer depends on beside its request, as a job stores it, and what a restart makes of a change."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Fingerprint(NamedTuple):
    """The names are stored. A fact that only one side has is not compared, so a later release can add some."""

    model: Mapping[str, Any]  # with other values, the answers would be another model's
    arithmetic: Mapping[str, Any]  # with other values, they may round otherwise

    def refusal(self, now: "Fingerprint") -> str | None:
        if changes := _changes(self.model, now.model):
            return f"it was begun on another model, which differs in its {', '.join(changes)}"
        return None

    def warning(self, now: "Fingerprint") -> str | None:
        old, new = self.arithmetic, now.arithmetic
        if changes := [f"the {name} from {old[name]} to {new[name]}" for name in _changes(old, new)]:
            return f"the bits may differ from an uninterrupted run's, after a change of {', '.join(changes)}"
        return None


def _changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    return [name for name, value in old.items() if new.get(name, value) != value]
