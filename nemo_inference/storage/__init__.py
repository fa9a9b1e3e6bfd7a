"""Archives, documents, pickles and chunked tensors, read safely and lazily. It knows no model."""
