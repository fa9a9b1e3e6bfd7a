"""What needs the extra [nemo]. Run by scripts/check_nemo, because NeMo takes minutes to install."""

import base64
import json

import pytest
from nemo.collections.common.tokenizers import AutoTokenizer, ByteLevelTokenizer, RegExTokenizer, SentencePieceTokenizer
from nemo.collections.common.tokenizers.tiktoken_tokenizer import TiktokenTokenizer
from nemo.core.connectors.save_restore_connector import SaveRestoreConnector

from nemo_inference.checkpoints.formats import open_checkpoint
from nemo_inference.checkpoints.nemo.writer import write_nemo
from tests.checkpoints import builders as build
from tests.checkpoints.recordings import fixture
from tests.support.models import SMOL
from tests.support.pairs import SMALL
from tests.support.servers import in_process

TEXT = "the café in 東京, CCl"


def model_with(folder, rows, tokenizer, files=None, **keys):
    weights = build.random_weights()
    words = weights["embedding.word_embeddings.weight"]
    weights["embedding.word_embeddings.weight"] = words.repeat(3, 1)[:rows]
    changes = {"tokenizer": tokenizer, "activation": "fast-swiglu", **keys}
    build.save_ranks(build.start(folder, **changes), weights)
    for name, text in (files or {}).items():
        (folder / name).write_text(text, encoding="utf-8")
    return build.pack(folder)


def tiktoken_model(folder):
    tokens = [*(bytes([byte]) for byte in range(256)), b"th", b"the", b" c", "é".encode(), b"\xe6\x9d", b" i", b" in"]
    entries = [
        {"rank": rank, "token_bytes": base64.b64encode(token).decode(), "token_str": None}
        for rank, token in enumerate(tokens)
    ]
    section = {"library": "tiktoken", "vocab_file": "nemo:vocab.json"}
    archive = model_with(folder, 1280, section, {"vocab.json": json.dumps(entries)})
    return archive, TiktokenTokenizer(str(folder / "vocab.json"), vocab_size=1263)


def byte_model(folder):
    return model_with(folder, 512, {"library": "byte-level"}), ByteLevelTokenizer()


def old_byte_model(folder):
    archive = model_with(folder, 384, {"library": "byte-level"}, nemo_version="2.1.0")
    return archive, ByteLevelTokenizer(vocab_size=259, _pad_id=256, _bos_id=257, _eos_id=258)


def regex_model(folder):
    tokens = ["<PAD>", "?", "^", "&", "<MASK>", "<SEP>", "Cl", *sorted(set(TEXT) - {" "})]
    section = {"library": "regex", "model": "nemo:a.model", "vocab_file": "nemo:a.vocab"}
    archive = model_with(folder, 128, section, {"a.model": "Cl?", "a.vocab": "\n".join(tokens)})
    return archive, RegExTokenizer().load_tokenizer(str(folder / "a.model"), str(folder / "a.vocab"))


@pytest.mark.parametrize("make", [tiktoken_model, byte_model, old_byte_model, regex_model])
def test_nemo_s_own_tokenizers_are_served_and_converted(tmp_path, make):
    archive, theirs = make(tmp_path / "model")
    ids, text = theirs.text_to_ids(TEXT), TEXT.replace(" ", "?") if make is regex_model else TEXT
    with in_process(archive, **SMALL) as server:
        reply = server.generate(TEXT, greedy=True, tokens_to_generate=4, min_tokens_to_generate=4)
        assert reply["token_ids"][0][:-4] == ids
        assert reply["sentences"][0].startswith(text)
        assert server.complete(TEXT, echo=True, logprobs=0, max_tokens=0)["choices"][0]["text"] == TEXT
        assert (server.frontend.architecture.vocab_size, server.frontend.eos_ids) == (
            theirs.vocab_size,
            {theirs.eos_id},
        )
    checkpoint = open_checkpoint(str(archive))
    assert checkpoint.tokenizer.source.encode(TEXT) == ids
    write_nemo(checkpoint, tmp_path / "new.nemo")
    with in_process(tmp_path / "new.nemo", **SMALL) as server:
        assert server.generate(TEXT, greedy=True, tokens_to_generate=4, min_tokens_to_generate=4) == reply


def test_a_grammar_holds_on_tiktoken(tmp_path):
    format = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"enum": ["東京"]}}}
    with in_process(
        tiktoken_model(tmp_path / "model")[0], chat_template="{{ messages[0].content }}", **SMALL
    ) as server:
        assert json.loads(server.chat("the", response_format=format)["choices"][0]["message"]["content"]) == "東京"


def test_a_vocabulary_that_nemo_rejects_is_one_line(tmp_path):
    archive = model_with(tmp_path / "model", 1280, {"library": "tiktoken", "vocab_file": "v.json"}, {"v.json": "[1]"})
    assert "NeMo cannot load this checkpoint's tiktoken tokenizer" in build.refusal(archive)


@pytest.mark.parametrize(
    "model", [fixture("legacy_swiglu_tp2"), fixture("legacy_gpt_tp2"), SMOL], ids=["pieces", "pairs", "smol"]
)
def test_nemo_opens_the_config_and_tokenizer_of_our_archive(tmp_path, model):
    checkpoint, connector = open_checkpoint(str(model)), SaveRestoreConnector()
    write_nemo(checkpoint, archive := tmp_path / "new.nemo")
    config = connector.restore_from(None, str(archive), return_config=True, map_location="cpu")
    assert (config.num_layers, config.hidden_size) == (
        checkpoint.architecture.num_layers,
        checkpoint.architecture.hidden_size,
    )
    connector._unpack_nemo_file(str(archive), str(folder := tmp_path / "unpacked"))
    section = config.tokenizer
    paths = {key: str(folder / it.removeprefix("nemo:")) for key, it in section.items() if str(it).startswith("nemo:")}
    match section.library:
        case "sentencepiece":
            theirs = SentencePieceTokenizer(paths["model"], legacy=section.sentencepiece_legacy)
        case "megatron":
            # NeMo names the hub's gpt2 here, but transformers 5 would prefer its tokenizer.json to these files.
            (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
            theirs = AutoTokenizer(str(tmp_path), paths["vocab_file"], paths["merge_file"])
        case "huggingface":
            theirs = AutoTokenizer(section.type, use_fast=section.use_fast)
    ours = checkpoint.tokenizer
    assert (theirs.text_to_ids(TEXT), theirs.eos_id) == (ours.encode(TEXT), ours.eos_id)
