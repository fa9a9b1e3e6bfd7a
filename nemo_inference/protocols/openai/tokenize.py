"""vLLM's `/tokenize` and `/detokenize`."""

from nemo_inference.engine.call import Caller
from nemo_inference.errors import InvalidRequestError
from nemo_inference.frontend.frontend import Frontend
from nemo_inference.protocols.openai.generation import Json
from nemo_inference.protocols.openai.messages import chat_prompt
from nemo_inference.protocols.openai.schemas import ConversationBody, DetokenizeBody, TokenizeBody


def tokenize(frontend: Frontend, body: TokenizeBody, caller: Caller) -> Json:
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
        ids = frontend.prompts.tokenize("messages", chat_prompt(body), caller, frontend.engine)
    spellings = [frontend.tokenizer.spelling(id) for id in ids] if body.return_token_strs else None
    return {"count": len(ids), "max_model_len": frontend.prompts.longest_prompt, "tokens": ids, "token_strs": spellings}


def detokenize(frontend: Frontend, body: DetokenizeBody) -> Json:
    frontend.check_name(body.model)
    frontend.prompts.check_tokenizable("tokens", len(body.tokens))
    frontend.prompts.check_ids("tokens", body.tokens)
    return {"prompt": frontend.tokenizer.decode(body.tokens, special_tokens=True)}
