"""OpenAI's API, with the additions that vLLM's clients use."""
