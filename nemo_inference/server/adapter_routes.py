"""vLLM's routes that load and unload LoRA adapters."""

from flask import Blueprint, Response
from pydantic import Field

from nemo_inference.frontend.adapters import load_adapter, unload_adapter
from nemo_inference.frontend.frontend import Frontend
from nemo_inference.protocols.openai.schemas import OpenAIBody
from nemo_inference.server.wire import reply, takes


class UnloadAdapterBody(OpenAIBody):
    lora_name: str


class LoadAdapterBody(UnloadAdapterBody):
    lora_path: str = Field(min_length=1, max_length=4096)


def adapter_routes(frontend: Frontend) -> Blueprint:
    """They must be registered among the admin routes."""
    routes = Blueprint("adapters", __name__)

    @routes.post("/v1/load_lora_adapter")
    @takes(LoadAdapterBody)
    def load(body: LoadAdapterBody) -> Response:
        """Load a LoRA adapter from the server's disk. Requests then choose it by `model`."""
        load_adapter(frontend, body.lora_name, body.lora_path)
        return reply({"success": True, "lora_name": body.lora_name})

    @routes.post("/v1/unload_lora_adapter")
    @takes(UnloadAdapterBody)
    def unload(body: UnloadAdapterBody) -> Response:
        """Unload a LoRA adapter, once the requests before this one have ended."""
        unload_adapter(frontend, body.lora_name)
        return reply({"success": True, "lora_name": body.lora_name})

    return routes
