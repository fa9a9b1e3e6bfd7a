"""NeMo's Python calls, on one rank."""

import pytest
import torch
from omegaconf import OmegaConf, open_dict
from pytorch_lightning import LightningModule, Trainer
from torch.utils.data import DataLoader

from nemo_inference import compat
from nemo_inference.compat import MegatronGPTModel, MegatronServer, NLPDDPStrategy, NLPSaveRestoreConnector, generate
from tests.compat.recordings import FIXTURES, LLAMA, close_to, recorded, unpacked
from tests.support.models import load_reference, reference_greedy

CASES = recorded(LLAMA, None)
FIELDS = ["sentences", "tokens", "logprob", "full_logprob", "token_ids", "offsets"]
SCORED_FIELDS = ["sentences", "tokens", "token_ids", "logprob", "full_logprob", "offsets"]


def new_trainer(**options):
    options = {"strategy": NLPDDPStrategy(), "accelerator": "cpu", "devices": 1, "precision": 32} | options
    return Trainer(logger=False, enable_progress_bar=False, **options)


@pytest.fixture(scope="module")
def model():
    return MegatronGPTModel.restore_from(LLAMA, trainer=new_trainer())


def test_the_public_names_are_those_that_nemo_s_scripts_import():
    assert [getattr(compat, name).__name__ for name in compat.__all__] == compat.__all__
    assert not hasattr(compat, "Runtime")


def test_a_model_has_what_scripts_touch(model):
    from megatron.core import parallel_state

    model.freeze()
    assert isinstance(model, LightningModule)
    assert model.cuda() is model
    assert (model.cfg.hidden_size, model.cfg.get("fp8", False)) == (64, False)
    with pytest.raises(AttributeError):
        model.model.language_model.encoder.activations_checkpoint_method = None
    assert (torch.distributed.get_rank(), parallel_state.get_tensor_model_parallel_rank()) == (0, 0)
    tokenizer, reply = model.tokenizer, CASES[0][1]
    assert (tokenizer.bos_id, tokenizer.eos_id, tokenizer.vocab_size) == (1, 2, 490)
    assert tokenizer.text_to_ids("When the class") == reply["token_ids"][0][:6]
    assert tokenizer.ids_to_tokens(reply["token_ids"][0]) == reply["tokens"][0]
    assert tokenizer.ids_to_text(torch.tensor(reply["token_ids"][0])) == reply["sentences"][0]


@pytest.mark.parametrize("case", [0, 2, 5, 6, 8])
def test_the_function_gives_nemo_s_recorded_replies(model, case):
    keywords, expected = dict(CASES[case][0]), CASES[case][1]
    reply = generate(model, keywords.pop("sentences"), **keywords)
    assert list(reply) == FIELDS
    assert all(reply[key] == expected[key] for key in ("sentences", "tokens", "token_ids", "offsets"))
    if expected["logprob"]:
        assert reply["logprob"][0].tolist() == close_to(expected["logprob"][0])
    else:
        assert reply["logprob"] is reply["full_logprob"] is None


def test_shorter_rows_of_the_tensors_are_filled_with_zeros(model):
    prompts, keywords = ["Each", "For example, set and"], {"tokens_to_generate": 1, "greedy": True, "all_probs": True}
    reply, alone = generate(model, prompts, **keywords), generate(model, prompts[:1], **keywords)
    short, long = (len(ids) - 1 for ids in reply["token_ids"])
    assert (reply["logprob"].shape, reply["full_logprob"].shape) == ((2, long), (2, long, 490))
    for key in "logprob", "full_logprob":
        assert torch.equal(reply[key][0, :short], alone[key][0])
        assert short < long
        assert not reply[key][0, short:].any()


def test_the_method_s_defaults_are_30_greedy_tokens_after_bos(model):
    request, expected = CASES[2]
    ids = model.generate(request["sentences"], None)["token_ids"][0]
    assert ids[: len(expected["token_ids"][0])] == expected["token_ids"][0]
    assert len(ids) == len(expected["token_ids"][0]) - request["tokens_to_generate"] + 30


def test_the_method_s_two_dicts_reach_the_engine(model):
    request, expected = CASES[8]
    sampling = {"use_greedy": False, "top_k": 1, "add_BOS": False, "end_strings": OmegaConf.create(["<|endoftext|>"])}
    reply = model.generate(OmegaConf.create(request["sentences"]), {"max_length": 14, "min_length": 12}, sampling)
    assert reply["token_ids"] == expected["token_ids"] != CASES[7][1]["token_ids"]


def test_padded_ids_and_lengths_get_no_bos(model):
    [expected] = CASES[0][1]["token_ids"]
    ids = torch.tensor([expected[:6] + [2] * 9, expected[:9] + [2] * 6])
    reply = model.generate((ids, torch.tensor([6, 9])), {"max_length": 4, "min_length": 0})
    assert reply["token_ids"] == [expected[:10], expected[:13]]


def test_python_takes_more_prompts_than_the_queue_holds(model):
    prompts = [[3 + n % 400] for n in range(1300)]
    rows = generate(model, prompts, tokens_to_generate=1, greedy=True)["token_ids"]
    assert [row[:1] for row in rows] == prompts
    assert rows[1299] == rows[99]


def test_compute_logprob_scores_the_inputs(model):
    request, expected = CASES[5]
    reply = model.generate(request["sentences"], None, {"compute_logprob": True})
    count = len(expected["token_ids"][0]) - request["tokens_to_generate"]
    assert list(reply) == SCORED_FIELDS
    assert reply["sentences"] == request["sentences"]
    assert all(reply[key] == [expected[key][0][:count]] for key in ("tokens", "token_ids", "offsets"))
    assert reply["logprob"][0].tolist() == close_to(expected["logprob"][0][:count])
    assert [table.shape for table in reply["full_logprob"]] == [(count, 490)]


def test_predict_gives_a_reply_for_each_batch_and_scores_greedily():
    model = MegatronGPTModel.restore_from(LLAMA, trainer=new_trainer())  # the shared one may have a config by now
    prompts = CASES[1][0]["sentences"]
    assert model.predict_step(prompts, 0) is None
    config = {"tokens_to_generate": 3, "greedy": True, "compute_logprob": False, "use_flash_attention": True}
    model.set_inference_config(config)
    assert model.get_inference_config() == config
    replies = model.trainer.predict(model, DataLoader(prompts, batch_size=2))
    assert replies == [generate(model, batch, **config) for batch in (prompts[:2], prompts[2:])]
    model.set_inference_config(OmegaConf.create({"compute_logprob": True, "greedy": False, "temperature": 100.0}))
    [scored] = model.trainer.predict(model, DataLoader(prompts, batch_size=3))
    assert [row[-1] for row in scored["logprob"]] == [table[-1].max() for table in scored["full_logprob"]]


def test_predict_takes_conversations_as_a_data_loader_collates_them(model):
    request, expected = recorded(LLAMA, "/v1/chat/completions")[1]
    model.set_inference_config({"tokens_to_generate": 8, "greedy": True, "compute_logprob": False, "add_BOS": True})
    [reply] = model.trainer.predict(model, DataLoader([request["messages"]] * 2, batch_size=2))
    assert reply["tokens"] == [expected["choices"][0]["tokens"]] * 2


@pytest.mark.parametrize(
    ("inputs", "keywords", "message"),
    [
        ("a text", {}, "inputs: Input should be a valid list"),
        (None, {}, "inputs: Input should be a valid list"),
        (["a", 3], {}, r"inputs\[1\]: Input should be a string or"),
        (["a", [490]], {}, r"inputs\[1\]: the token id 490 is outside"),
        ((torch.ones(1, 2, dtype=torch.long), torch.tensor([3])), {}, "inputs: each row of ids needs a length"),
        (["a"], {"tokens_to_generate": 0}, "tokens_to_generate: Input should be greater"),
        (["a"], {"beam_size": 4}, "beam_size: this field is not supported"),
        (["a"], {"strategy": object()}, "strategy: inference strategies are not supported"),
    ],
)
def test_a_bad_call_is_a_value_error_that_names_the_argument(model, inputs, keywords, message):
    with pytest.raises(ValueError, match=f"^{message}"):
        generate(model, inputs, **{"tokens_to_generate": 1} | keywords)


def test_an_edited_config_is_used_and_its_sizes_do_not_hide_how_the_files_are_cut(tmp_path):
    archive = FIXTURES / "legacy_swiglu_tp2.nemo"
    request, expected = recorded(archive)[3]
    connector, trainer = NLPSaveRestoreConnector(), new_trainer()
    connector.model_extracted_dir = unpacked(archive, tmp_path / "model")
    given = {"restore_path": "moved.nemo", "trainer": trainer, "save_restore_connector": connector}
    config = MegatronGPTModel.restore_from(**given, return_config=True)
    assert config.tensor_model_parallel_size == 2
    OmegaConf.set_struct(config, True)
    with open_dict(config):
        config.update(tensor_model_parallel_size=1, sequence_parallel=False, precision=trainer.precision)

    def logprobs(override):
        model = MegatronGPTModel.restore_from(**given, override_config_path=override, map_location="cuda:0")
        keywords = {"tokens_to_generate": 8, "min_tokens_to_generate": 8, "greedy": True, "compute_logprob": True}
        return generate(model, request["sentences"], **keywords)["logprob"][0].tolist()

    assert logprobs(config) == close_to(expected["logprob"][0])
    for change in {"rotary_base": 50}, {"precision": "bf16-mixed"}:
        OmegaConf.save(OmegaConf.to_container(config) | change, tmp_path / "edited.yaml")
        assert logprobs(tmp_path / "edited.yaml") != close_to(expected["logprob"][0])


def test_a_lightning_checkpoint_loads_with_its_hparams_file():
    folder = FIXTURES / "legacy_gpt_tp2_lightning"
    request, expected = recorded(folder)[0]
    model = MegatronGPTModel.load_from_checkpoint(
        folder / "checkpoints" / "megatron_gpt--step=0-last.ckpt", hparams_file=folder / "hparams.yaml"
    )
    assert generate(model, request["sentences"], tokens_to_generate=24, greedy=True)["tokens"] == expected["tokens"]


def test_a_hugging_face_model_goes_through_the_same_steps(tiny_model):
    trainer = new_trainer()
    config = MegatronGPTModel.restore_from(tiny_model, trainer=trainer, return_config=True)
    config.update(precision=trainer.precision, activations_checkpoint_method=None)
    model = MegatronGPTModel.restore_from(tiny_model, config, trainer=trainer)
    reply = generate(model, [[5, 6, 7]], tokens_to_generate=12, greedy=True)
    assert reply["token_ids"] == [reference_greedy(load_reference(tiny_model), [5, 6, 7], 12)]


@pytest.mark.parametrize(
    ("options", "changes", "message"),
    [
        ({"devices": 2, "strategy": "ddp"}, {}, r"2 devices needs strategy=NLPDDPStrategy\(\)"),
        ({}, {"pipeline_model_parallel_size": 2}, "tensor 1 x pipeline 2 x data 1 must equal the trainer's devices"),
        ({}, {"tensor_model_parallel_size": 2}, "tensor 2 x pipeline 1 x data 1 must equal the trainer's devices"),
        ({}, {"precision": 64}, "precision=64 is not supported"),
    ],
)
def test_a_layout_that_cannot_run_is_refused_by_name(options, changes, message):
    config = OmegaConf.merge(MegatronGPTModel.restore_from(LLAMA, return_config=True), changes)
    with pytest.raises(ValueError, match=message):
        MegatronGPTModel.restore_from(LLAMA, config, trainer=new_trainer(**options))


def test_the_server_s_app_shares_the_engine_with_later_calls():
    model, (request, expected) = MegatronGPTModel.restore_from(LLAMA), CASES[0]
    with pytest.raises(ValueError, match="inference_strategy"):
        MegatronServer(model, inference_strategy=object())
    client = MegatronServer(model).app.test_client()
    for _ in range(2):
        assert client.put("/generate", json=request).json == expected
        reply = generate(model, request["sentences"], tokens_to_generate=24, greedy=True)
        assert reply["sentences"] == expected["sentences"]
