"""OpenAI's messages, tools and image parts, as the front end's chat prompt; and vLLM's routes that tokenise."""

import json
from contextlib import suppress
from typing import Any

from nemo_inference.engine.call import Caller
from nemo_inference.errors import InvalidRequestError
from nemo_inference.frontend.conversations import joined
from nemo_inference.frontend.frontend import Frontend
from nemo_inference.frontend.request import ChatPrompt, ImageInput, Reasoning
from nemo_inference.protocols.openai import schemas
from nemo_inference.protocols.openai.message_schemas import ImagePart, Message, TextPart, Tool, ToolCall
from nemo_inference.protocols.openai.schemas import ConversationBody
from nemo_inference.tokenization.chat import Content, Conversation


def chat_prompt(body: ConversationBody, offer_tools: bool = True) -> ChatPrompt:
    if body.continue_final_message and body.add_generation_prompt:
        raise InvalidRequestError("continue_final_message", "it cannot be used together with add_generation_prompt")
    conversation = Conversation(
        [_message(f"messages[{n}]", message) for n, message in enumerate(body.messages)],
        [_tool(tool) for tool in body.tools if offer_tools] or None,
        not body.continue_final_message and body.add_generation_prompt is not False,
        body.continue_final_message,
        body.chat_template_kwargs,
        body.sanitize_control_tokens,
    )
    urls = {
        f"messages[{m}].content[{n}]": part.image_url
        for m, message in enumerate(body.messages)
        if isinstance(message.content, list)
        for n, part in enumerate(message.content)
        if isinstance(part, ImagePart)
    }
    images = [ImageInput(field, f"{field}.image_url.url", it.url, it.detail == "low") for field, it in urls.items()]
    return ChatPrompt(conversation, images)


def _message(field: str, message: Message) -> dict[str, Any]:
    if message.content is None and message.role != "assistant":
        raise InvalidRequestError(f"{field}.content", "Field required")
    if message.tool_calls and message.role != "assistant":
        raise InvalidRequestError(f"{field}.tool_calls", "only the assistant makes calls")
    content = message.content or message.refusal or ""
    optional = {
        "name": message.name,
        "reasoning_content": message.reasoning_content or message.reasoning,
        "tool_call_id": message.tool_call_id,
        "tool_calls": [_call(call) for call in message.tool_calls],
    }
    return {
        "role": "system" if message.role == "developer" else message.role,
        "content": content if isinstance(content, str) else joined("\n", map(_part, content)),
        **{key: value for key, value in optional.items() if value},
    }


def _part(part: TextPart | ImagePart) -> Content:
    return [{"type": "image"}] if isinstance(part, ImagePart) else part.text


def _call(call: ToolCall) -> dict[str, Any]:
    arguments = call.function.arguments or "{}"
    with suppress(ValueError, RecursionError):  # templates want an object; a call that was cut short stays text
        arguments = json.loads(arguments)
    return {"id": call.id, "type": "function", "function": {"name": call.function.name, "arguments": arguments}}


def _tool(tool: Tool) -> dict[str, Any]:
    return tool.model_dump(exclude_none=True, exclude={"function": {"strict"}})


def tokenize(frontend: Frontend, body: schemas.TokenizeBody, caller: Caller) -> dict[str, Any]:
    frontend.check_name(body.model)
    if body.prompt is not None:
        if others := sorted(body.model_fields_set & ConversationBody.model_fields.keys()):
            raise InvalidRequestError(others[0], "it cannot be used together with prompt")
        frontend.prompts.check_tokenizable("prompt", len(body.prompt))
        ids = frontend.tokenizer.encode(body.prompt, body.add_special_tokens is not False)
    elif not body.messages:
        raise InvalidRequestError("prompt", "give either prompt or messages")
    elif body.add_special_tokens:
        raise InvalidRequestError("add_special_tokens", "with messages, the chat template writes the special tokens")
    else:
        reasoning = Reasoning(effort=body.reasoning_effort)
        ids = frontend.prompts.tokenize("messages", chat_prompt(body), caller, frontend.engine, reasoning)
    spellings = [frontend.tokenizer.spelling(id) for id in ids] if body.return_token_strs else None
    return {"count": len(ids), "max_model_len": frontend.prompts.longest_prompt, "tokens": ids, "token_strs": spellings}


def detokenize(frontend: Frontend, body: schemas.DetokenizeBody) -> dict[str, Any]:
    frontend.check_name(body.model)
    frontend.prompts.check_tokenizable("tokens", len(body.tokens))
    frontend.prompts.check_ids("tokens", body.tokens)
    return {"prompt": frontend.tokenizer.decode(body.tokens, special_tokens=True)}
