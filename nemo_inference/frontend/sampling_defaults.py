"""`--generation-config`: the model's own sampling settings, for the fields that a request leaves out."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from nemo_inference.errors import StartupError
from nemo_inference.frontend.request import GenerationRequest

log = logging.getLogger(__name__)


class _GenerationConfig(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    do_sample: bool = True
    temperature: float = Field(1.0, ge=0)
    top_k: int = Field(0, ge=-1)
    top_p: float = Field(1.0, ge=0, le=1)
    min_p: float = Field(0.0, ge=0, le=1)
    repetition_penalty: float = Field(1.0, gt=0)
    max_tokens: int = Field(1, ge=1, validation_alias="max_new_tokens")


def read_defaults(generation_config: Mapping[str, Any], is_applied: bool) -> dict[str, Any]:
    """By the names of a request's fields."""
    listed = ", ".join(f"{key} {str(value)[:40]}" for key, value in generation_config.items())
    if not is_applied:
        if listed:
            log.info("the model's generation config has %s; --generation-config would apply them", listed)
        return {}
    try:
        config = _GenerationConfig.model_validate(generation_config)
    except ValidationError as error:
        first = error.errors()[0]
        problem = "it is not supported" if first["type"] == "extra_forbidden" else first["msg"]
        raise StartupError(f"--generation-config cannot apply the model's {first['loc'][0]}: {problem}") from None
    log.info("sampling defaults from the model's generation config: %s", listed or "none")
    defaults = config.model_copy(update={"top_k": 0} if config.top_k < 0 else {})
    greedy = {} if config.do_sample else {"temperature": 0.0}
    return defaults.model_dump(exclude_unset=True, exclude={"do_sample"}) | greedy


def with_model_defaults(request: GenerationRequest, defaults: Mapping[str, Any]) -> GenerationRequest:
    if not (changes := {name: value for name, value in defaults.items() if name in request.unset}):
        return request
    max_tokens = changes.pop("max_tokens", request.max_tokens)
    return replace(request, max_tokens=max_tokens, sampling=replace(request.sampling, **changes))
