"""The routes that generate or tokenise: NeMo's, Megatron-LM's, OpenAI's, vLLM's and Anthropic's."""

import logging
import time
from collections.abc import Generator, Iterator
from itertools import chain
from typing import Any, Protocol

from flask import Blueprint, Response, request

from nemo_inference.errors import InvalidRequestError
from nemo_inference.frontend.events import GenerationResult
from nemo_inference.frontend.frontend import Frontend
from nemo_inference.frontend.generation import Generation
from nemo_inference.frontend.request import GenerationRequest
from nemo_inference.frontend.semaphore import WeightedSemaphore
from nemo_inference.protocols.anthropic import translation as anthropic
from nemo_inference.protocols.anthropic.schemas import CountTokensBody, MessagesBody
from nemo_inference.protocols.ids import tenant_of
from nemo_inference.protocols.nemo import generation as nemo
from nemo_inference.protocols.nemo.schemas import GenerateBody, MegatronBody
from nemo_inference.protocols.openai import chat, completions, messages, schemas
from nemo_inference.protocols.openai.generation import DONE, ReplyWriter, sse
from nemo_inference.protocols.openai.responses import translation as responses
from nemo_inference.protocols.openai.responses.schemas import ResponseBody
from nemo_inference.protocols.openai.responses.store import ResponseStore
from nemo_inference.server.context import RequestContext, current
from nemo_inference.server.streams import relayed
from nemo_inference.server.wire import MESSAGES_PATH, record_error, reply, takes

log = logging.getLogger(__name__)


def nemo_routes(frontend: Frontend) -> Blueprint:
    routes = Blueprint("nemo", __name__)
    full_logprobs = WeightedSemaphore(4 * nemo.MAX_FULL_LOGPROBS, "numbers for all_probs")

    @routes.route("/generate", methods=["PUT", "POST"])
    @takes(GenerateBody)
    def generate(body: GenerateBody) -> Response:
        """Continue each of `sentences`, as NeMo's server did."""
        context = current()
        generation = frontend.prepare(nemo.translate(body), context.caller())
        if body.all_probs:
            context.held.enter_context(full_logprobs.hold(nemo.count_full_logprobs(frontend, generation)))
        result = context.submit(generation).result()
        return Response(nemo.reply(frontend.tokenizer, body, result), mimetype="application/json")

    @routes.route("/api", methods=["PUT", "POST"])
    @takes(MegatronBody)
    def api(body: MegatronBody) -> Response:
        """Continue or score each of `prompts`, as Megatron-LM's server did."""
        generation = frontend.prepare(nemo.translate_megatron(body), current().caller())
        return reply(nemo.megatron_reply(frontend.tokenizer, body, current().submit(generation).result()))

    return routes


def openai_routes(frontend: Frontend) -> Blueprint:
    routes = Blueprint("openai", __name__)
    card = {
        "id": frontend.name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "nemo-inference",
        "max_model_len": frontend.prompts.longest_prompt,
        "input_modalities": ["text", "image"] if frontend.prompts.images else ["text"],
    }

    def adapter_card(name: str) -> dict[str, Any]:
        return card | {"id": name, "parent": frontend.name}

    @routes.get("/v1/models")
    def models() -> Response:
        """List the served model, and then its LoRA adapters."""
        return reply({"object": "list", "data": [card, *map(adapter_card, frontend.adapters)]})

    @routes.get("/v1/models/<anything:model>")
    def model(model: str) -> Response:
        """Describe the served model, or one of its adapters."""
        return reply(card if frontend.check_name(model) == frontend.own_adapter else adapter_card(model))

    @routes.post("/v1/completions")
    @takes(schemas.NemoCompletionBody if frontend.for_nemo_clients else schemas.CompletionBody)
    def complete(body: schemas.CompletionBody) -> Response:
        """Continue or score one prompt or several."""
        return _respond(frontend, *completions.translate(frontend, body), body.stream)

    @routes.post("/v1/chat/completions")
    @takes(schemas.NemoChatBody if frontend.for_nemo_clients else schemas.ChatBody)
    def answer(body: schemas.ChatBody) -> Response:
        """Write the next message of a conversation."""
        if unknown := sorted({key[:40] for message in body.messages for key in message.model_extra or ()}):
            log.warning("%s ignores the messages' unknown keys %s", request.path, unknown[:8])
        return _respond(frontend, *chat.translate(frontend, body), body.stream)

    @routes.post("/tokenize")
    @takes(schemas.TokenizeBody)
    def tokenize(body: schemas.TokenizeBody) -> Response:
        """Give the token ids of a prompt or a conversation."""
        return reply(messages.tokenize(frontend, body, current().caller()))

    @routes.post("/detokenize")
    @takes(schemas.DetokenizeBody)
    def detokenize(body: schemas.DetokenizeBody) -> Response:
        """Give the text of token ids, special ones included."""
        return reply(messages.detokenize(frontend, body))

    return routes


def response_routes(frontend: Frontend, store: ResponseStore) -> Blueprint:
    routes = Blueprint("responses", __name__)

    @routes.post("/v1/responses")
    @takes(ResponseBody)
    def create(body: ResponseBody) -> Response:
        """Write the next items of a conversation, as OpenAI's Responses API does."""
        return _respond(frontend, *responses.translate(frontend, body, store, tenant_of(current().key)), body.stream)

    @routes.get("/v1/responses/<id>")
    def retrieve(id: str) -> Response:
        """Give a stored response."""
        if request.args.get("stream", "false") != "false":
            raise InvalidRequestError("stream", "a stored response cannot be streamed")
        return Response(store.get(tenant_of(current().key), id, "id").response, mimetype="application/json")

    @routes.delete("/v1/responses/<id>")
    def delete(id: str) -> Response:
        """Delete a stored response."""
        store.delete(tenant_of(current().key), id)
        return reply({"id": id, "object": "response", "deleted": True})

    return routes


def anthropic_routes(frontend: Frontend) -> Blueprint:
    routes = Blueprint("anthropic", __name__)

    @routes.post(MESSAGES_PATH)
    @takes(MessagesBody)
    def create(body: MessagesBody) -> Response:
        """Write the next message of a conversation, as Anthropic's Messages API does."""
        return _respond(frontend, *anthropic.translate(frontend, body), body.stream)

    @routes.post(f"{MESSAGES_PATH}/count_tokens")
    @takes(CountTokensBody)
    def count_tokens(body: CountTokensBody) -> Response:
        """Count the tokens of a conversation's prompt."""
        return reply(anthropic.count_tokens(frontend, body, current().caller()))

    return routes


class _TypedEventWriter(Protocol):
    """For an API whose stream ends with an event of its own, and not with `DONE`."""

    def whole(self, result: GenerationResult) -> dict[str, Any]: ...

    def stream(self, generation: Generation) -> Iterator[bytes]: ...

    def failure(self, status: int, body: dict[str, Any]) -> bytes: ...


_Writer = ReplyWriter | _TypedEventWriter


def _respond(frontend: Frontend, asked: GenerationRequest, writer: _Writer, streaming: bool) -> Response:
    context = current()
    generation = context.submit(frontend.prepare(asked, context.caller()), streaming)
    if not streaming:
        whole, version = writer.whole(generation.result()), generation.call.weight_version
        return reply(whole | {"weight_version": version} if version else whole)
    events = writer.stream(generation)
    first = next(filter(None, events))  # an error before the first event can still have its own status
    stream = relayed(_with_ending(chain([first], events), writer, context), generation.call, context.connection)
    return Response(stream, mimetype="text/event-stream", headers={"Cache-Control": "no-cache"})


def _with_ending(events: Iterator[bytes], writer: _Writer, context: RequestContext) -> Generator[bytes, None, None]:
    try:
        yield from events
    except GeneratorExit:  # a write has found that the caller left
        context.code = "cancelled"
        raise
    except Exception as error:  # the status has been sent, so the error is an event
        status, body = record_error(error, context)
        yield sse(body) if isinstance(writer, ReplyWriter) else writer.failure(status, body)
    if isinstance(writer, ReplyWriter):
        yield DONE
