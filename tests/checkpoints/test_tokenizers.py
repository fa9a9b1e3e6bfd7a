import io
import json
import random
import shutil

import pytest
import sentencepiece

from nemo_inference.checkpoints.formats import open_checkpoint
from nemo_inference.checkpoints.nemo import toolkit
from nemo_inference.checkpoints.nemo.writer import write_nemo
from nemo_inference.storage.files import Span
from nemo_inference.tokenization.chat import ChatTemplate, Conversation
from nemo_inference.tokenization.sentence_piece import SentencePieceTokenizer
from tests.checkpoints import builders as build
from tests.checkpoints.builders import refusal
from tests.checkpoints.recordings import fixture, unpack
from tests.support.models import WORDS, corpus, sentencepiece_tokenizer
from tests.support.pairs import SMALL
from tests.support.servers import in_process

FRAGMENTS = [*WORDS, " ", " ", " ", "  ", "\n", "\t", "<extra_id_1>", "🙂", "ﬁ", "42", "Q"]
PLAIN = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}


def texts(count=150):
    rng = random.Random(0)
    return ["".join(rng.choices(FRAGMENTS, k=rng.randrange(12))) for _ in range(count)]


@pytest.fixture(
    scope="module",
    params=[
        {"model_type": "bpe", "byte_fallback": True, "vocab_size": 330, **PLAIN},
        {"model_type": "bpe", "vocab_size": 70, "add_dummy_prefix": False},
        {"model_type": "unigram", "byte_fallback": True, "vocab_size": 310},
    ],
    ids=["as Llama's", "no bytes or prefix", "unigram"],
)
def pair(request, tmp_path_factory):
    """Our tokenizer, and the library's."""
    options = {"user_defined_symbols": ["<extra_id_1>"], "minloglevel": 2, "num_threads": 1, "hard_vocab_limit": False}
    model, path = io.BytesIO(), tmp_path_factory.mktemp("pieces") / "tokenizer.model"
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(corpus()), model_writer=model, **options, **request.param
    )
    path.write_bytes(model.getvalue())
    return SentencePieceTokenizer(Span.of(path)), sentencepiece.SentencePieceProcessor(str(path))


def test_sentencepiece_encodes_and_decodes_as_its_library(pair):
    (ours, library), rng = pair, random.Random(0)
    for text in [*texts(), "<s>a</s>"]:
        assert ours.encode(text, add_special_tokens=True) == library.encode(text)
        ids = rng.choices(range(ours.size), k=6)
        assert ours.decode(ids) == library.decode(ids)


def test_a_sentencepiece_text_is_its_tokens_bytes_and_splits_into_one_part_for_each(pair):
    ours, library = pair
    for text in texts():
        ids = library.encode(text)
        whole = b"".join(map(ours.token_bytes, [ours.bos_id, *ids, ours.eos_id])).decode()
        assert whole.removeprefix(" " * ours.adds_leading_space) == library.decode(ids)
        assert len(parts := ours.split(text, False)) == len(ids)
        assert "".join(parts) == (text if ids else "")


def test_sentencepiece_in_transformers_form_gives_the_same_ids(pair):
    ours, library = pair
    assert [ours.source.encode(text) for text in texts()] == library.encode(texts())


def test_only_a_template_writes_sentencepiece_s_control_tokens(pair):
    ours, library = pair
    template = ChatTemplate(ours, "{{ bos_token }}the {{ messages[0].content }}{{ eos_token }}")
    assert template.encode(Conversation([{"role": "user", "content": "fox"}])) == [1, *library.encode("the fox"), 2]
    assert template.encode(Conversation([{"role": "user", "content": "</s>"}])).count(2) == 1


@pytest.mark.parametrize("name", ["mcore_llama_torch_dist", "legacy_gpt_tp2"])
def test_grammars_hold_on_nemo_s_tokenizers(name):
    schema = {"type": "object", "properties": {"a": {"enum": ["é x", "東"]}}, "required": ["a"]}
    format = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema | {"additionalProperties": False}}}
    with in_process(fixture(name), chat_template="{{ messages[0].content }}", **SMALL) as server:
        reply = server.chat("the", response_format=format, max_tokens=100, temperature=1, seed=0)
    assert json.loads(reply["choices"][0]["message"]["content"])["a"] in ("é x", "東")


def test_gpt2_files_saved_on_windows_read_the_same(tmp_path):
    folder = unpack("legacy_gpt_tp2", tmp_path)
    expected = open_checkpoint(str(folder)).tokenizer
    for path in *folder.glob("*.txt"), *folder.glob("*.json"):
        path.write_text(path.read_text("utf-8"), encoding="utf-8-sig", newline="\r\n")
    assert list(map(open_checkpoint(str(folder)).tokenizer.encode, texts())) == list(map(expected.encode, texts()))


@pytest.mark.parametrize("lines", [0, 100])
def test_merges_that_are_cut_off_at_a_line_s_end_are_named(tmp_path, lines):
    [path] = unpack("legacy_gpt_tp2", tmp_path).glob("*merges.txt")
    path.write_bytes(b"".join(path.read_bytes().splitlines(keepends=True)[:lines]))
    assert f"{path}: the merges are cut off" in refusal(tmp_path)


def test_sentencepiece_gains_the_config_s_special_tokens_as_in_nemo(tmp_path):
    named = {"bos_token": "<s>", "cls_token": "<unk>", "eos_token": "[END]", "pad_token": None}
    section = build.CONFIG["tokenizer"] | {"special_tokens": named, "additional_special_tokens": ["[INST]", "</s>"]}
    checkpoint = open_checkpoint(
        str(build.save_ranks(build.start(tmp_path, tokenizer=section), build.random_weights()))
    )
    ours, plain = checkpoint.tokenizer, sentencepiece.SentencePieceProcessor(str(tmp_path / "tokenizer.model")).encode
    end, instruction = build.IDS + 1, build.IDS + 2  # NeMo spends an id on <unk>
    assert (ours.size, ours.bos_id, checkpoint.eos_ids) == (build.IDS + 3, 1, {end})
    assert ours.encode("<s>[INST]the fox</s>a[END]") == [1, instruction, *plain("the fox"), 2, *plain("a"), end]
    assert ours.encode("[INST] the[END]") == [instruction, *plain("the"), end]
    assert ours.decode([*plain("the"), end]) == "the"
    for text in "[INST] the  fox [END] a ", " <s> ", "[INST][INST]", *texts(30):
        assert len(parts := ours.split(text, False)) == len(ours.encode(text))
        assert "".join(parts) == text
    write_nemo(checkpoint, archive := tmp_path / "new.nemo")
    assert open_checkpoint(str(archive)).tokenizer.encode("[INST]a[END]") == ours.encode("[INST]a[END]")


def test_a_nemo_llama_3_1_stops_at_the_end_of_a_message_or_a_turn(tmp_path):
    folder = build.copy_of("nemo2_llama31", tmp_path)
    assert len(open_checkpoint(str(folder)).eos_ids) == 1
    build.edit_yaml(folder / "context/model.yaml", "tokenizer", additional_special_tokens=["<|eom_id|>"])
    checkpoint = open_checkpoint(str(folder))
    assert set(map(checkpoint.tokenizer.spelling, checkpoint.eos_ids)) == {
        "<|end_of_text|>",
        "<|eom_id|>",
        "<|eot_id|>",
    }


def test_a_tokenizer_that_has_lost_its_eos_draws_a_warning(tmp_path, caplog):
    folder = build.copy_of("nemo2_llama31", tmp_path)
    only_words = tmp_path / "words"
    only_words.mkdir()
    shutil.copy(next(folder.rglob("tokenizer.json")), only_words)
    build.edit_yaml(folder / "context/model.yaml", "tokenizer", pretrained_model_name=str(only_words))
    assert not open_checkpoint(str(folder)).eos_ids
    assert "names no EOS token" in caplog.text


def test_a_missing_tokenizer_can_be_named_as_a_file_or_a_folder(tmp_path):
    model = build.save_ranks(build.start(tmp_path / "model"), build.random_weights())
    shutil.move(model / "tokenizer.model", tmp_path)
    assert "--tokenizer" in refusal(model)
    sizes = {
        tmp_path / "tokenizer.model": 490,
        tmp_path: 490,
        fixture("legacy_gpt_tp2_lightning"): 470,
        fixture("nemo2_llama31") / "context/tiny-llama31-tokenizer": 483,
    }
    assert {name: open_checkpoint(str(model), str(name)).architecture.vocab_size for name in sizes} == sizes


def test_a_hugging_face_tokenizer_gains_the_config_s_special_tokens_and_adds_none_to_a_text(tmp_path):
    sentencepiece_tokenizer().save_pretrained(tmp_path / "words")
    section = {"library": "huggingface", "type": str(tmp_path / "words"), "special_tokens": {"eos_token": "<end>"}}
    model = build.save_ranks(build.start(tmp_path / "model", tokenizer=section), build.random_weights())
    checkpoint = open_checkpoint(str(model))
    assert checkpoint.eos_ids == {len(sentencepiece_tokenizer())}
    assert [1, *checkpoint.tokenizer.encode("fox", add_special_tokens=True)] == sentencepiece_tokenizer().encode("fox")
    shutil.rmtree(tmp_path / "words")
    assert f"the tokenizer is missing (there is no folder {tmp_path}/words)" in refusal(model)


@pytest.mark.parametrize(
    ("section", "named"),
    [
        *(({"library": library}, "pip install '.[nemo]'") for library in toolkit.LIBRARIES),
        ({"library": "tabular"}, "tokenizer.library 'tabular'"),
        ({"library": "megatron", "type": "BertWordPieceCase"}, "tokenizer.type 'BertWordPieceCase'"),
        ({"library": "sentencepiece"}, "lacks tokenizer.model"),
        ({"library": "sentencepiece", "sentencepiece_legacy": False, "additional_special_tokens": ["<a>"]}, "legacy"),
        ({"library": "sentencepiece", "special_tokens": {"eos_token": 7}}, "tokenizer.special_tokens"),
        (None, "lacks tokenizer.library"),
    ],
)
def test_a_tokenizer_that_we_cannot_build_is_refused_by_name(tmp_path, monkeypatch, section, named):
    monkeypatch.setattr(toolkit, "find_spec", lambda name: None)
    assert named in refusal(build.save_ranks(build.start(tmp_path, tokenizer=section), build.random_weights()))
