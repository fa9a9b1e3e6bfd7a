"""The routes that load or change something. They exist only with --admin-key, and take that key alone."""

from typing import Annotated

from flask import Blueprint, Response, request
from pydantic import Field

from nemo_inference.command import Sleep, Wake
from nemo_inference.errors import InvalidRequestError
from nemo_inference.frontend.frontend import Frontend
from nemo_inference.frontend.updates import update_weights
from nemo_inference.protocols.validation import UNSUPPORTED, Body
from nemo_inference.server.access import ADMIN
from nemo_inference.server.adapter_routes import adapter_routes
from nemo_inference.server.wire import reply, takes


class UpdateWeightsBody(Body):
    model_path: Annotated[str, Field(pattern=r"^[^\x00]+$", max_length=4096)]
    weight_version: str | None = None


def admin_routes(frontend: Frontend) -> Blueprint:
    """Another blueprint is guarded in the same way once it is registered on this one."""
    routes = Blueprint(ADMIN, __name__)
    routes.register_blueprint(adapter_routes(frontend))

    @routes.get("/get_weight_version")
    def weight_version() -> Response:
        """The version of the weights, which is null until they are replaced."""
        return reply({"weight_version": frontend.engine.buffer.model_state.weight_version})

    @routes.post("/update_weights_from_disk")
    @takes(UpdateWeightsBody)
    def update_weights_from_disk(body: UpdateWeightsBody) -> Response:
        """Replace the weights by those of a checkpoint of the same model, on the server's disk."""
        version = update_weights(frontend.engine, body.weight_version, body.model_path)
        return reply({"success": True, "weight_version": version})

    @routes.post("/sleep")
    def sleep() -> Response:
        """Give the KV cache's memory back, and with `?level=2` the weights' too."""
        _refuse_options_but("level")
        if (level := request.args.get("level", "1")) not in ("1", "2"):
            raise InvalidRequestError("level", "it must be 1 or 2")
        frontend.engine.commands.run(Sleep(drops_weights=level == "2"))
        return is_sleeping()

    @routes.post("/wake_up")
    def wake_up() -> Response:
        """Take that memory again."""
        _refuse_options_but()
        frontend.engine.commands.run(Wake())
        return is_sleeping()

    @routes.get("/is_sleeping")
    def is_sleeping() -> Response:
        """Whether the model is asleep, and whether it needs an update before it can serve."""
        state = frontend.engine.buffer.model_state
        return reply({"is_sleeping": state.is_asleep, "needs_weights": state.lacks_weights})

    return routes


def _refuse_options_but(*known: str) -> None:
    if unknown := next((name for name in request.args if name not in known), None):
        raise InvalidRequestError(unknown[:40], UNSUPPORTED)
    if request.get_data().strip() not in (b"", b"{}"):
        raise InvalidRequestError("body", "this route takes none")
