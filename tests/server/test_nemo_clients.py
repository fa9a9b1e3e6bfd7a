"""What clients of NeMo's `/v1` routes and chat forms rely on."""

import dataclasses

import pytest
import sentencepiece

from nemo_inference import Generator
from nemo_inference.checkpoints.formats import open_checkpoint
from tests.compat.recordings import FIXTURES, LLAMA, close_to, recorded, unpacked
from tests.support.runners import Scripted
from tests.support.servers import in_process

ROLES = {"prefix": "{_bos_}", "roles": {"User": "[INST] {_content_} [/INST]", "Assistant": "{_content_}{_eos_}"}}


@pytest.fixture(scope="module")
def llama():
    with in_process(LLAMA) as client:
        yield client


@pytest.fixture(scope="module")
def with_roles(tmp_path_factory):
    folder = unpacked(LLAMA, tmp_path_factory.mktemp("roles"), {"tokenizer": {"chat_template": ROLES}})
    with in_process(folder, wrap_runner=Scripted, served_model_name="roles") as client:
        client.pieces = sentencepiece.SentencePieceProcessor(str(next(folder.glob("*.model"))))
        yield client


def messages(*turns):
    return [{"role": role, "content": content} for role, content in turns]


def prompt_of(server, conversation, **fields):
    tokens = server.ok("POST", "/tokenize", {"messages": conversation, **fields}).json["tokens"]
    return server.ok("POST", "/detokenize", {"tokens": tokens}).json["prompt"]


@pytest.mark.parametrize(("body", "expected"), recorded(LLAMA, "/v1/completions"))
def test_completions_give_nemo_s_text_tokens_and_log_probabilities(llama, body, expected):
    reply = llama.complete(**{"temperature": 0} | body)  # the default is OpenAI's 1, and not NeMo's 0
    [choice], [theirs] = reply["choices"], expected["choices"]
    assert (choice["text"], choice["tokens"], choice["finish_reason"]) == (theirs["text"], theirs["tokens"], "length")
    assert reply["usage"]["total_tokens"] == len(theirs["tokens"])
    if theirs["logprobs"] is None:
        assert choice["logprobs"] is None
    else:
        assert choice["logprobs"]["token_logprobs"] == close_to(theirs["logprobs"][-8:])
        [echoed] = llama.complete(**body, echo=True)["choices"]
        assert echoed["logprobs"]["token_logprobs"][1:] == close_to(theirs["logprobs"])
        assert echoed["tokens"] == theirs["tokens"]


@pytest.mark.parametrize(("body", "expected"), recorded(LLAMA, "/v1/chat/completions"))
def test_chat_gives_nemo_s_text_tokens_and_log_probabilities(llama, body, expected):
    [choice], [theirs] = llama.ok("POST", "/v1/chat/completions", body).json["choices"], expected["choices"]
    assert (choice["message"]["content"], choice["tokens"]) == (theirs["message"]["content"], theirs["tokens"])
    if theirs["logprobs"]:
        assert [entry["logprob"] for entry in choice["logprobs"]["content"]] == close_to(theirs["logprobs"][-8:])


def test_end_strings_stop_a_completion_and_stay_in_it(llama):
    fields = {"temperature": 0, "logprobs": False, "end_strings": ["<|endoftext|>", "X with"]}
    [choice] = llama.complete("When the class", **fields)["choices"]
    assert (choice["text"], choice["finish_reason"], choice["logprobs"]) == (" st anX with", "stop", None)


def test_a_nemo_checkpoint_answers_to_any_name_unless_it_is_given_one(llama, with_roles, tiny):
    assert llama.chat("Hi", model="gpt-43b", max_tokens=1)["model"] == "gpt-43b"
    assert with_roles.request("POST", "/v1/completions", {"prompt": "a", "model": "gpt-43b"}).status == 404
    assert "tokens" not in tiny.complete("a", model="nemo model")["choices"][0]


def test_unknown_keys_are_ignored_and_logged_but_openai_s_own_are_refused(llama, caplog):
    fields = {"temperature": 0, "max_tokens": 4}
    assert llama.complete("If", greedy=False, **fields)["choices"] == llama.complete("If", **fields)["choices"]
    capitalised = {"role": "User", "content": "Hi"}
    assert llama.chat(capitalised, add_BOS=True, **fields)["choices"] == llama.chat("Hi", **fields)["choices"]
    assert "/v1/completions ignores the unknown keys ['greedy']" in caplog.text
    reply = llama.request("POST", "/v1/chat/completions", {"messages": [capitalised], "functions": []})
    assert (reply.status, reply.json["error"]["param"]) == (400, "functions")


def test_a_message_s_unknown_keys_are_ignored_and_logged_but_openai_s_own_are_refused(llama, caplog):
    fields, message = {"temperature": 0, "max_tokens": 4}, {"role": "user", "content": "Hi"}
    assert llama.chat(message | {"label": "a"}, **fields)["choices"] == llama.chat(message, **fields)["choices"]
    assert "ignores the messages' unknown keys ['label']" in caplog.text
    reply = llama.request("POST", "/v1/chat/completions", {"messages": [message | {"function_call": {}}]})
    assert (reply.status, reply.json["error"]["param"]) == (400, "messages[0].function_call")


def test_top_k_may_be_a_whole_float(llama):
    assert llama.complete("If", top_k=1.0)["choices"] == llama.complete("If", temperature=0)["choices"]
    assert llama.request("POST", "/v1/completions", {"prompt": "If", "top_k": 1.5}).status == 400


def test_a_nemo_checkpoint_s_completion_gets_no_bos_unasked():
    with in_process(FIXTURES / "nemo2_llama31") as server:
        plain = server.generate("Each", tokens_to_generate=1)["tokens"][0][:-1]
        assert server.complete("Each", max_tokens=1)["choices"][0]["tokens"][:-1] == plain


def test_the_turn_format_has_one_header_and_keeps_labels(llama):
    assert prompt_of(llama, messages(("user", "Hi"))) == (
        "<extra_id_0>System\n\n<extra_id_1>User\nHi\n<extra_id_1>Assistant\n"
    )
    turns = messages(("user", "Hi"), ("system", "First"), ("system", "Later"), ("assistant", "<extra_id_2>quality:4\n"))
    text = "<extra_id_0>System\nFirst\n<extra_id_1>User\nHi\n<extra_id_1>Assistant\n<extra_id_2>quality:4\n"
    assert prompt_of(llama, turns, continue_final_message=True) == text
    assert prompt_of(llama, turns, add_generation_prompt=False) == text + "\n"
    reply = llama.request("POST", "/v1/chat/completions", {"messages": turns, "chat_template_kwargs": {"a": 1}})
    assert (reply.status, reply.json["error"]["param"]) == (400, "chat_template_kwargs")


@pytest.mark.parametrize("ending", ["\n<extra_id_1>", "\n<extra_id_2>", "<extra_id_1>"])
def test_an_answer_ends_before_the_next_turn_or_its_labels(with_roles, ending):
    with_roles.runner.script = with_roles.pieces.encode(f"A type.\nYes{ending}User\nMore")
    [choice] = with_roles.chat("Hi")["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == (" A type.\nYes", "stop")
    assert choice["tokens"][-1] == ending.strip()
    events = with_roles.chat("Hi", stream=True)
    assert "".join(event["choices"][0]["delta"].get("content", "") for event in events) == " A type.\nYes"
    message = with_roles.ok("POST", "/v1/messages", {"messages": messages(("user", "Hi")), "max_tokens": 99}).json
    assert (message["stop_reason"], message["stop_sequence"]) == ("end_turn", None)


def test_a_marker_that_is_a_special_token_ends_an_answer_too(tiny_model, monkeypatch):
    markers = dict.fromkeys(["end_of_name", "end_of_turn"], "\n")
    markers |= {"system_turn_start": "\x00", "turn_start": "<s>", "label_start": "\x12"}
    checkpoint = open_checkpoint(tiny_model)
    checkpoint = dataclasses.replace(checkpoint, nemo_config={"data": {"chat_prompt_tokens": markers}})
    monkeypatch.setattr("nemo_inference.frontend.opening.open_checkpoint", lambda *_, **__: checkpoint)
    with in_process(tiny_model, wrap_runner=Scripted) as server:
        for marker in "<s>", "\x12":
            server.runner.script = checkpoint.tokenizer.encode(f"the fox\n{marker}User")
            assert server.chat("Hi")["choices"][0]["message"]["content"] == "the fox"


def test_a_chat_template_from_the_command_line_wins():
    with in_process(LLAMA, chat_template="Q: {{ messages[0].content }}") as server:
        assert prompt_of(server, messages(("user", "Hi"))) == "Q: Hi"


def test_both_chat_forms_of_sentences_follow_the_tokenizer_s_template(with_roles):
    encode, fields = with_roles.pieces.encode, {"greedy": True, "tokens_to_generate": 1, "add_BOS": True}
    texts = [("Hi", "A type.", "And?"), ("When", "Each", "Why")]
    roles = "User", "Assistant", "User"
    expected = [[1, *encode(f"[INST] {a} [/INST]{b}"), 2, *encode(f"[INST] {c} [/INST]")] for a, b, c in texts]
    plain = with_roles.generate(*(messages(*zip(roles, row, strict=True)) for row in texts), **fields)
    assert [ids[:-1] for ids in plain["token_ids"]] == expected
    collated = messages(*(([role] * 2, turn) for role, *turn in zip(roles, *texts, strict=True)))
    assert with_roles.generate(*collated, **fields) == plain


def test_each_route_falls_back_on_the_format_that_the_model_has(llama, tiny, tmp_path):
    conversation = messages(("user", "the fox"))
    changes = {"tokenizer": {"chat_template": ROLES}, "data": {"chat_prompt_tokens": None}}
    with in_process(unpacked(LLAMA, tmp_path, changes)) as roles_only:
        for server in llama, tiny, roles_only:
            tokens = server.ok("POST", "/tokenize", {"messages": conversation}).json["tokens"]
            assert server.generate(conversation, tokens_to_generate=1)["token_ids"][0][:-1] == tokens
        assert "[INST] the fox [/INST]" in prompt_of(roles_only, conversation)


@pytest.mark.parametrize(
    ("sentences", "message"),
    [
        ([messages(("Robot", "a"))], "sentences[0]: the chat template has no role 'Robot'; it has User, Assistant"),
        ([[{"role": "User"}]], "sentences[0][0].content: Field required"),
        ([messages(("User", "a" * 1_000_000))], "sentences[0]: the prompt has 1000004 characters"),
        (messages(("User", "a")), "sentences[0].role: Input should be a valid array"),
        (messages((["User"] * 2, ["a"] * 2), (["User"], ["a"])), "sentences[1]: role and content need 2 entries"),
        (messages((["User"] * 129, ["a"] * 129)), "sentences: it holds 129 conversations; at most 128"),
    ],
    ids=range(6),
)
def test_a_bad_conversation_is_named(with_roles, sentences, message):
    reply = with_roles.request("PUT", "/generate", {"sentences": sentences})
    assert reply.status == 400
    assert reply.json["error"]["message"].startswith(message)


def test_a_job_s_completion_line_ignores_a_messages_key_as_the_route_does():
    line = {"custom_id": "a", "url": "/v1/completions", "body": {"prompt": "Hi", "max_tokens": 1, "messages": 1}}
    with Generator(LLAMA, kernels="cpu") as generator:
        assert generator.generate([line])[0]["response"]["status_code"] == 200


def test_a_constraint_is_enforced_or_refused_but_never_dropped(llama):
    assert llama.complete("If", guided_grammar='root ::= "so"')["choices"][0]["text"] == "so"
    reply = llama.request("POST", "/v1/completions", {"prompt": "If", "structural_tag": "{}"})
    assert (reply.status, reply.json["error"]["param"]) == (400, "structural_tag")


@pytest.mark.parametrize(("path", "prompts"), [("/generate", "sentences"), ("/api", "prompts")])
def test_nemo_s_and_megatron_s_routes_refuse_a_constraint_unless_it_is_empty(llama, path, prompts):
    body = {prompts: ["If"], "tokens_to_generate": 1}
    for key, value in {"bad_words": ["so"], "guided_grammar": 'root ::= "so"', "structural_tag": "{}"}.items():
        reply = llama.request("PUT", path, body | {key: value})
        assert (reply.status, key in str(reply.json)) == (400, True)
    empty = {"bad_words": [], "guided_json": None, "response_format": {"type": "text"}, "stream": False}
    assert llama.request("PUT", path, body | empty).status == 200
