"""A text-generation server whose answers never depend on who else is in the batch.

The command line and the HTTP routes are the public interface. These modules are internal.
"""
