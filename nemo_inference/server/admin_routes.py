"""The routes that load or change something. They exist only with --admin-key, and take that key alone."""

from flask import Blueprint, Response

from nemo_inference.frontend.frontend import Frontend
from nemo_inference.server.access import ADMIN
from nemo_inference.server.adapter_routes import adapter_routes
from nemo_inference.server.wire import reply


def admin_routes(frontend: Frontend) -> Blueprint:
    """Another blueprint is guarded in the same way once it is registered on this one."""
    routes = Blueprint(ADMIN, __name__)
    routes.register_blueprint(adapter_routes(frontend))

    @routes.get("/get_weight_version")
    def weight_version() -> Response:
        """The version of the weights, which is null until they are replaced."""
        return reply({"weight_version": frontend.engine.buffer.model_state.weight_version})

    return routes
