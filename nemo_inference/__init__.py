"""A text-generation server whose answers never depend on who else is in the batch.

The command line, the HTTP routes and the names in `nemo_inference.compat` are the public interface.
All other modules are internal.
"""

__version__ = "0.1.0"
