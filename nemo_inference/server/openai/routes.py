"""The routes of the OpenAI API, and vLLM's two for tokens."""

import logging
import time

from flask import Blueprint, Response, request

from nemo_inference.errors import InvalidRequestError
from nemo_inference.server.openai import chat, completions
from nemo_inference.server.openai.conversations import Conversations, characters
from nemo_inference.server.openai.generation import respond
from nemo_inference.server.openai.image_parts import uploads_in, with_images
from nemo_inference.server.openai.schemas import (
    ChatBody,
    CompletionBody,
    ConversationBody,
    DetokenizeBody,
    NemoChatBody,
    NemoCompletionBody,
    TokenizeBody,
)
from nemo_inference.server.service import Service
from nemo_inference.server.wire import reply, takes

log = logging.getLogger(__name__)

_TOKENIZED_CHARACTERS = 1 << 20  # or the longest that a prompt can be, if that is more


def blueprint(service: Service) -> Blueprint:
    routes = Blueprint("openai", __name__)
    conversations = Conversations(service.chat_template)
    card = {
        "id": service.name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "nemo-inference",
        "max_model_len": service.longest_prompt,
        "input_modalities": ["text", "image"] if service.images else ["text"],
    }

    @routes.get("/v1/models")
    def models() -> Response:
        """List the served model."""
        return reply({"object": "list", "data": [card]})

    @routes.get("/v1/models/<anything:model>")
    def model(model: str) -> Response:
        """Describe the served model."""
        service.check_name(model)
        return reply(card)

    @routes.post("/v1/completions")
    @takes(NemoCompletionBody if service.for_nemo_clients else CompletionBody)
    def complete(body: CompletionBody) -> Response:
        """Continue or score one prompt or several."""
        service.check_name(body.model)
        return respond(service, body, completions.read(service, body))

    @routes.post("/v1/chat/completions")
    @takes(NemoChatBody if service.for_nemo_clients else ChatBody)
    def answer(body: ChatBody) -> Response:
        """Write the next message of a conversation."""
        service.check_name(body.model)
        if unknown := sorted({key[:40] for message in body.messages for key in message.model_extra or ()}):
            log.warning("%s ignores the messages' unknown keys %s", request.path, unknown[:8])
        return respond(service, body, chat.read(service, conversations, body))

    @routes.post("/tokenize")
    @takes(TokenizeBody)
    def tokenize(body: TokenizeBody) -> Response:
        """Give the token ids of a prompt or a conversation."""
        service.check_name(body.model)
        ids = _tokenize(service, conversations, body)
        spellings = [service.tokenizer.spelling(id) for id in ids] if body.return_token_strs else None
        return reply(
            {"count": len(ids), "max_model_len": service.longest_prompt, "tokens": ids, "token_strs": spellings}
        )

    @routes.post("/detokenize")
    @takes(DetokenizeBody)
    def detokenize(body: DetokenizeBody) -> Response:
        """Give the text of token ids, special ones included."""
        service.check_name(body.model)
        _check_size(service, "tokens", len(body.tokens))
        service.check_ids("tokens", body.tokens)
        return reply({"prompt": service.tokenizer.decode(body.tokens, special_tokens=True)})

    return routes


def _tokenize(service: Service, conversations: Conversations, body: TokenizeBody) -> list[int]:
    if body.prompt is not None:
        if others := sorted(body.model_fields_set & ConversationBody.model_fields.keys()):
            raise InvalidRequestError(others[0], "it cannot be used together with prompt")
        _check_size(service, "prompt", len(body.prompt))
        return service.tokenizer.encode(body.prompt, body.add_special_tokens is not False)
    if not body.messages:
        raise InvalidRequestError("prompt", "give either prompt or messages")
    if body.add_special_tokens:
        raise InvalidRequestError("add_special_tokens", "with messages, the chat template writes the special tokens")
    uploads, conversation = uploads_in(service, body), conversations.translate(body)
    _check_size(service, "messages", characters(conversation))
    return with_images(service, conversations.encode(conversation), uploads)[0]


def _check_size(service: Service, field: str, size: int) -> None:
    if size > (limit := max(_TOKENIZED_CHARACTERS, service.longest_text)):
        raise InvalidRequestError(field, f"its length is {size}; the limit is {limit}")
