"""OpenAI's Batch API, and its line format, which `generate` and `Generator` use too."""
