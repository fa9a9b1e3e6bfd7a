"""How many prompt tokens a step may hold while streams wait for it, from how long recent steps took."""

from nemo_inference.step import Step

_TARGET_SECONDS = 0.1
_LEAST_TOKENS = 64  # fewer would leave the processor waiting for the weights
_TOKENS_PER_DECODING_ROW = 4  # or prompts could not keep a large batch full


class StepTimes:
    def __init__(self) -> None:
        self._tokens_per_second = 0.0

    def record(self, step: Step, seconds: float) -> None:
        if len(step) < (tokens := sum(row.stop - row.start for row in step)) >= _LEAST_TOKENS and seconds > 0:
            rate = tokens / seconds
            self._tokens_per_second = (
                min(rate, (rate + self._tokens_per_second) / 2) if self._tokens_per_second else rate
            )

    def prompt_tokens(self, decoding_rows: int) -> int:
        in_time = int(_TARGET_SECONDS * self._tokens_per_second) - decoding_rows
        return max(in_time, _LEAST_TOKENS, _TOKENS_PER_DECODING_ROW * decoding_rows)
