"""The Flask app."""

from flask import Flask, Response
from werkzeug.routing import BaseConverter

from nemo_inference.errors import EngineStoppedError
from nemo_inference.server import openapi
from nemo_inference.server.nemo import routes as nemo_api
from nemo_inference.server.openai import routes as openai_api
from nemo_inference.server.service import Service
from nemo_inference.server.wire import MAX_BODY_BYTES, error_reply, reply


class _Anything(BaseConverter):
    """A model's name may be a path, with a slash anywhere."""

    regex = ".+"
    part_isolating = False


def create_app(service: Service) -> Flask:
    app = Flask(__name__, static_folder=None)
    app.config["MAX_CONTENT_LENGTH"] = MAX_BODY_BYTES
    app.url_map.converters["anything"] = _Anything
    app.register_error_handler(Exception, error_reply)
    app.register_blueprint(nemo_api.blueprint(service))
    app.register_blueprint(openai_api.blueprint(service))

    @app.get("/health")
    def health() -> Response:
        """200 while the engine can generate."""
        if not service.engine.healthy:
            raise EngineStoppedError("the engine has stopped")
        return reply({"status": "ok"})

    @app.get("/openapi.json")
    def description() -> Response:
        """This description."""
        return reply(document)

    document = openapi.document(app)
    return app
