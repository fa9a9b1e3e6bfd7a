"""A text-generation server whose answers never depend on who else is in the batch.

The command line, the HTTP routes, `Generator`, and the names in `nemo_inference.client` and `nemo_inference.compat`
are the public interface. All other modules are internal.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nemo_inference.offline.generator import Generator

__all__ = ["Generator"]
__version__ = "0.2.0"


def __getattr__(name: str) -> Any:
    """Imported when first used, because it brings torch."""
    if name != "Generator":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from nemo_inference.offline.generator import Generator

    return Generator
