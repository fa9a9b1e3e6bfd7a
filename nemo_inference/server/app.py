"""The Flask app."""

from flask import Flask, Response

from nemo_inference.errors import EngineStoppedError
from nemo_inference.server import nemo_api, openai_api
from nemo_inference.server.service import Service
from nemo_inference.server.wire import MAX_BODY_BYTES, error_reply, reply


def create_app(service: Service) -> Flask:
    app = Flask(__name__, static_folder=None)
    app.config["MAX_CONTENT_LENGTH"] = MAX_BODY_BYTES
    app.register_error_handler(Exception, error_reply)
    app.register_blueprint(nemo_api.blueprint(service))
    app.register_blueprint(openai_api.blueprint(service))

    @app.get("/health")
    def health() -> Response:
        if not service.engine.healthy:
            raise EngineStoppedError("the engine has stopped")
        return reply({"status": "ok"})

    return app
