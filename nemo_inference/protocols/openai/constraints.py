"""OpenAI's and vLLM's fields for structured output."""

from nemo_inference.errors import InvalidRequestError
from nemo_inference.frontend.constraints import Constraint, JsonSchema, choice_constraint, json_value, regex_constraint
from nemo_inference.protocols.openai.schemas import GenerationBody, ResponseFormat


def output_constraint(body: GenerationBody) -> Constraint | None:
    structured = body.structured_outputs
    schemas: dict[str, JsonSchema | None] = {
        "response_format": _format_schema(body.response_format),
        "structured_outputs.json": structured.json_schema,
        "structured_outputs.json_object": {"type": "object"} if structured.json_object else None,
        "guided_json": body.guided_json,
    }
    patterns = {"structured_outputs.regex": structured.regex, "guided_regex": body.guided_regex}
    choices = {"structured_outputs.choice": structured.choice, "guided_choice": body.guided_choice}
    asked = [
        *(Constraint(field, json_value(field, schema)) for field, schema in schemas.items() if schema is not None),
        *(regex_constraint(field, pattern) for field, pattern in patterns.items() if pattern is not None),
        *(choice_constraint(field, texts) for field, texts in choices.items() if texts),
    ]
    if len(asked) > 1:
        raise InvalidRequestError(asked[1].field, f"it cannot be used together with {asked[0].field}")
    return asked[0] if asked else None


def _format_schema(format: ResponseFormat | None) -> JsonSchema | None:
    if format is None:
        return None
    if (format.type == "json_schema") != (format.json_schema is not None):
        raise InvalidRequestError("response_format.json_schema", "it goes with the type json_schema, and with no other")
    if format.json_schema:
        return format.json_schema.json_schema
    return {"type": "object"} if format.type == "json_object" else None
