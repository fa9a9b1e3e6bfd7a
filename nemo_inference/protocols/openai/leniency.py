"""The fields that we do not implement: those that are safe to ignore, and those that never are."""

import logging
from functools import cache
from typing import Any, ClassVar

from pydantic import model_validator

from nemo_inference.protocols.validation import Body

log = logging.getLogger(__name__)

# Other servers' hints and bookkeeping, none of which can change the output. Any object of a body may have them.
IGNORED = frozenset(
    """
    cache_control cache_prompt prompt_cache_options prompt_cache_breakpoint id_slot session_id conversation_id rid
    keep_alive guided_decoding_backend kv_transfer_params provider route usage trace trace_id extra_content
    provider_specific_fields provider_metadata providerOptions provider_options thought_signature
    litellm_call_id litellm_metadata stream_reasoning
    """.split()  # noqa: SIM905
)

IGNORED_IN_REQUEST = frozenset(
    """
    metadata store service_tier safety_identifier prompt_cache_key prompt_cache_retention request_id
    priority prediction spaces_between_special_tokens
    """.split()  # noqa: SIM905
)

# What providers add to a reply, and clients then send back in the history.
IGNORED_IN_HISTORY = frozenset(
    "id status created_at timestamp metadata model finish_reason thinking_blocks reasoning_details".split()  # noqa: SIM905
)

# What other servers call their constraints on the output.
OTHERS_CONSTRAINTS = frozenset(
    """
    structural_tag guided_whitespace_pattern guided_json_object grammar ebnf regex json_schema nvext
    logits_processors custom_logit_processor bad_words_ids bad_words_list
    """.split()  # noqa: SIM905
)

# With their sampling settings. NeMo's clients may send unknown keys, but not these.
NEVER_IGNORED = OTHERS_CONSTRAINTS | frozenset(
    """
    stop_words_list stop_regex no_stop_trim
    no_repeat_ngram_size typical_p top_a repetition_detection prompt_embeds documents chat_template
    """.split()  # noqa: SIM905
)


class OpenAIBody(Body):
    """A null is the same as a field that is left out."""

    ignored: ClassVar[frozenset[str]] = frozenset()  # beside those that any object may have

    @model_validator(mode="before")
    @classmethod
    def _without_the_idle(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        given = {key: value for key, value in fields.items() if value is not None}
        for key in [key for key in given if (key in IGNORED or key in cls.ignored) and key not in cls.model_fields]:
            log_once(key)
            del given[key]
        return given


@cache
def log_once(name: str) -> None:
    log.info("the field %s is accepted and ignored, since it cannot change the output", name)
