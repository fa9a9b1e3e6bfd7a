"""Generation without HTTP: `LoadedModel` opens and closes a model, and its `Frontend` turns requests into events."""
