"""NeMo's `/generate`, and Megatron-LM's `/api`."""

from flask import Blueprint, Response

from nemo_inference.frontend.frontend import Frontend
from nemo_inference.frontend.semaphore import WeightedSemaphore
from nemo_inference.protocols.nemo import generation as nemo
from nemo_inference.protocols.nemo import megatron
from nemo_inference.protocols.nemo.schemas import GenerateBody, MegatronBody
from nemo_inference.server.context import current
from nemo_inference.server.wire import reply, takes


def blueprint(frontend: Frontend) -> Blueprint:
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
        generation = frontend.prepare(megatron.translate(body), current().caller())
        return reply(megatron.reply(frontend.tokenizer, body, current().submit(generation).result()))

    return routes
