"""New weights, sleep and wake, on one rank."""

import json
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from nemo_inference import Generator
from nemo_inference.checkpoints.formats import open_checkpoint
from nemo_inference.checkpoints.names import module_of
from nemo_inference.model.gpt import Model
from nemo_inference.model.shard import Shard
from nemo_inference.server.policy import Policy
from tests.support import batches
from tests.support.backends import TRITON_MARKS, triton_kernels
from tests.support.families import ALL
from tests.support.models import save_tiny
from tests.support.servers import in_process
from tests.training.ranks import SMALL, answers, logits_of

ADMIN = {"Authorization": "Bearer admin"}
QUERY = "model.layers.0.self_attn.q_proj.weight"


def save_changed(old, folder):
    """The model with every weight moved, in float32, and its folder."""
    model = AutoModelForCausalLM.from_pretrained(old, dtype=torch.float32)
    torch.manual_seed(1)
    for weight in {it.data_ptr(): it for it in model.state_dict().values()}.values():
        weight.add_(torch.randn_like(weight) * 0.05)
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(old).save_pretrained(folder)
    return model, str(folder)


def fresh(folder, **options):
    with Generator(folder, **SMALL | options) as generator:
        return answers(generator)


@pytest.fixture(scope="module")
def changed(tiny_model, tmp_path_factory):
    model, folder = save_changed(tiny_model, tmp_path_factory.mktemp("changed"))
    return model.state_dict(), folder, fresh(folder)


@pytest.fixture
def generator(tiny_model):
    with Generator(tiny_model, **SMALL) as generator:
        yield generator


def _case(name, model, quick=False, **options):
    return pytest.param(model, options, id=name, marks=[] if quick else [pytest.mark.slow])


@pytest.mark.parametrize(
    ("model", "options"),
    [
        _case(
            "tied and padded bfloat16",
            {"tie_word_embeddings": True, "spare_rows": 5, "dtype": torch.bfloat16},
            True,
            dtype="float32",
        ),
        _case("int4", {}, True, quantize="int4"),
        _case("gpt2 on torch", {"kind": "gpt2"}, True, kernels="torch", max_model_len=64, max_batch_size=1),
        *(_case(name, model, name in ("gemma4_moe", "qwen3_next")) for name, model in ALL.items()),
    ],
)
def test_an_update_gives_the_bits_of_a_fresh_start(tmp_path, model, options):
    trained, folder = save_changed(old := save_tiny(tmp_path / "old", **model), tmp_path / "new")
    with Generator(old, **SMALL | options) as generator:
        before = answers(generator)
        assert generator.update_weights(trained) == "1"
        assert answers(generator) == fresh(folder, **options) != before
        assert generator.update_weights_from_disk(old) == "2"
        assert answers(generator) == before


def test_megatron_s_names_may_come_in_several_updates_and_a_result_names_its_version(generator, changed):
    _, folder, expected = changed
    tensors = [(f"module.{name}", it.read()) for name, it in open_checkpoint(folder).tensors.items()]
    assert "weight_version" not in generator.generate([[5]], max_tokens=1)[0]
    generator.update_weights(iter(tensors[:2]), weight_version="step-9")
    assert answers(generator) != expected
    assert generator.update_weights(tensors[2:]) == "step-10"
    assert answers(generator) == expected
    assert generator.generate([[5]], max_tokens=1)[0]["weight_version"] == "step-10"


def test_the_names_of_torch_s_wrappers_are_left_out(generator, changed):
    generator.update_weights({f"module._orig_mod.{name}": it for name, it in changed[0].items()})
    assert answers(generator) == changed[2]


def test_a_bad_update_leaves_the_old_weights_serving(generator, changed):
    state, before = changed[0], answers(generator)
    for bad, problem in [
        (state | {"model.extra.weight": state[QUERY]}, "model.extra.weight"),
        (state | {QUERY: state[QUERY][1:]}, r"q_proj.weight has the shape \[47, 48\]"),
        (state | {QUERY: state[QUERY].double()}, "float64"),
        (state | {QUERY: state[QUERY].numpy()}, "ndarray"),
        ({QUERY: state[QUERY]}, "lack layers.0.self_attn.k_proj"),
        ({"decoder.layers.0.mlp.linear_fc2.weight": state[QUERY]}, r"the model's is \[48, 84\]"),
        ({"decoder.layers.2.mlp.linear_fc2.weight": state[QUERY]}, "no place for decoder.layers.2"),
        ({}, "no weights"),
        ("a path", "must be a module"),
    ]:
        with pytest.raises(ValueError, match=problem):
            generator.update_weights(bad)
    with pytest.raises(ValueError, match="weight_version"):
        generator.update_weights(state, weight_version="a\nb")
    assert answers(generator) == before


def test_after_an_update_fails_halfway_nothing_is_served_until_a_complete_one(generator, changed, monkeypatch):
    state, _, expected = changed
    read = Shard.read
    with monkeypatch.context() as patch:
        patch.setattr(Shard, "read", lambda shard, name: 1 / 0 if ".1." in name else read(shard, name))
        with pytest.raises(RuntimeError, match="only partly replaced"):
            generator.update_weights(state)
    with pytest.raises(RuntimeError, match="only partly replaced"):
        answers(generator)
    with pytest.raises(ValueError, match="must have all"):
        generator.update_weights({"model.norm.weight": state["model.norm.weight"]})
    generator.update_weights(state)
    assert answers(generator) == expected


@pytest.mark.parametrize("kernels", ["cpu", "torch"])
def test_sleep_gives_memory_back_and_wake_serves_again(tiny_model, changed, kernels):
    options = {"kernels": kernels, "max_batch_size": 1}  # the torch back end's bits depend on the batch
    with Generator(tiny_model, **SMALL | options) as generator:
        model, before = generator._loaded.runner.stage.model, answers(generator)
        generator.sleep()
        assert len(model.kernels._cache) == 0
        with pytest.raises(RuntimeError, match="asleep"):
            answers(generator)
        generator.wake()
        assert answers(generator) == before

        generator.sleep(weights=True)
        data = model.weights._weights["output_layer"].data
        assert data.untyped_storage().nbytes() == 0 if kernels == "torch" else data.count_nonzero() < 2 * 4096 / 4
        generator.wake()
        with pytest.raises(RuntimeError, match="released"):
            answers(generator)
        generator.update_weights(changed[0])
        assert answers(generator) == fresh(changed[1], **options)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    "name", [pytest.param(it, marks=[pytest.mark.slow, *TRITON_MARKS]) for it in ("gpt_oss", "qwen3_next", "gemma4")]
)
@torch.inference_mode()
def test_triton_s_compiled_programs_see_new_weights_at_the_old_addresses(tmp_path, name):
    with torch.inference_mode(False):
        _, folder = save_changed(old := save_tiny(tmp_path / "old", **ALL[name]), tmp_path / "new")
    model, new = Model(open_checkpoint(old), triton_kernels(torch.float32)), open_checkpoint(folder)
    addresses = [weight.data.data_ptr() for weight in model.weights._weights.values()]
    model.weights.reload(Shard(new, 0, 1).read, set(map(module_of, new.tensors)))
    assert [weight.data.data_ptr() for weight in model.weights._weights.values()] == addresses
    assert torch.equal(logits_of(model), logits_of(Model(new, triton_kernels(torch.float32))))


def test_the_routes_update_from_disk_sleep_and_wake(tiny_model, changed, tmp_path):
    def post(path, body=None):
        return server.request("POST", path, body, **ADMIN)

    (bare := tmp_path / "bare").mkdir()  # as `save_pretrained` leaves a model, with no tokenizer
    for name in "config.json", "model.safetensors":
        (bare / name).write_bytes((Path(changed[1]) / name).read_bytes())
    config = json.loads((bare / "config.json").read_text())
    body = {"prompt": list(range(3, 43)), "max_tokens": 2, "logprobs": 0, "seed": 1}
    with in_process(tiny_model, policy=Policy(admin_key="admin"), state_dir=tmp_path / "state") as server:
        assert "weight_version" not in server.complete(**body)
        assert server.request("POST", "/update_weights_from_disk", {"model_path": str(bare)}).status == 401
        assert post("/update_weights_from_disk", {"model_path": str(bare)}).json["weight_version"] == "1"
        (bare / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.1}))
        for path, problem in (bare, "its norm epsilon is 0.1"), ("owner/model", "no file or folder"):
            reply = post("/update_weights_from_disk", {"model_path": str(path)})
            assert (reply.status, problem in reply.json["error"]["message"]) == (400, True)
        reply = server.complete(**body)
        assert (reply["choices"], reply["weight_version"]) == (changed[2][2], "1")
        assert server.ok("POST", "/v1/completions", body | {"stream": True}).headers["X-Weight-Version"] == "1"

        assert [post(path).status for path in ("/sleep?level=3", "/wake_up?tags=weights")] == [400, 400]
        assert post("/sleep?level=2").json == {"is_sleeping": True, "needs_weights": True}
        assert server.request("POST", "/v1/completions", body).status == 503
        batch = batches.submit(api := server.openai(), batches.batch_file([body]))
        batches.once(api, batch, lambda it: it.status == "in_progress")
        post("/update_weights_from_disk", {"model_path": changed[1], "weight_version": "b"})
        assert post("/wake_up").json == {"is_sleeping": False, "needs_weights": False}
        [line] = batches.lines(api, batches.ended(api, batch).output_file_id)
        assert [line["response"]["body"][key] for key in ("choices", "weight_version")] == [changed[2][2], "b"]


def test_a_request_of_a_job_that_an_update_cuts_in_two_runs_again(generator, changed, monkeypatch):
    state, folder, _ = changed
    buffer, asked = generator._loaded.frontend.engine.buffer, {"n": 2, "max_tokens": 3, "logprobs": 0, "seed": 1}
    put = buffer.put

    def put_and_update(*arguments, **options):
        monkeypatch.undo()
        call = put(*arguments, **options)
        generator.update_weights(state)
        return call

    monkeypatch.setattr(buffer, "put", put_and_update)
    [result] = generator.generate([[5]], **asked)
    with Generator(folder, **SMALL) as other:
        assert (result["weight_version"], result["choices"]) == ("1", other.generate([[5]], **asked)[0]["choices"])
