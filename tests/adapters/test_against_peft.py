"""Adapters that peft saved, on each back end, against peft's own log-probabilities."""

from dataclasses import replace

import pytest
import torch

from nemo_inference.checkpoints.adapters.formats import open_adapter
from nemo_inference.checkpoints.formats import open_checkpoint
from nemo_inference.checkpoints.quantization import quantize
from nemo_inference.kernels.reference import TorchKernels
from nemo_inference.model.adapters import share
from nemo_inference.model.gpt import Model
from nemo_inference.model.shard import Shard
from nemo_inference.runner.batch import pack, row_inputs, unpack
from nemo_inference.runner.dummy_run import prompt_row
from nemo_inference.settings import Quantize
from nemo_inference.step import NO_STATE, StateSlots
from nemo_inference.storage.tensor import ALL
from tests.support import families
from tests.support.adapters import save_adapter
from tests.support.backends import HAS_GPU, TRITON_MARKS, fastest_cpu_kernels, triton_kernels
from tests.support.models import reference_logprobs, save_tiny

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

BACK_ENDS = {
    "cpu": fastest_cpu_kernels,
    "torch": lambda dtype: TorchKernels(dtype, torch.device("cpu")),
    "triton": triton_kernels,
}
EVERY_LAYER = "q_proj k_proj v_proj o_proj gate_proj up_proj down_proj lm_head".split()  # noqa: SIM905
PATTERNS = {
    "target_modules": EVERY_LAYER,
    "rank_pattern": {"v_proj": 19, r"1\.mlp\.up_proj": 2},
    "alpha_pattern": {"o_proj": 1, "^model.layers.0.*gate_proj": 9},
    "use_rslora": True,
}
MODELS = families.ALL | {"gpt2": {"kind": "gpt2"}, "tied": {"kind": "qwen2", "tie_word_embeddings": True}}
QUICK = "gpt2", "pythia", "phi3", "deepseek_v3"


def load(checkpoint, kernels, rounding=Quantize.NONE, **folders):
    model = Model(quantize(checkpoint, rounding), kernels)
    kernels.allocate_cache(64, 8)
    for id, folder in folders.items():
        model.adapters.add(id, model.adapters.pack(open_adapter(str(folder), checkpoint)))
    return model


@torch.inference_mode()
def logits_of(model, *adapters, length=9, scored=True):
    """Of one prompt for each adapter, all in one step."""
    step = [prompt_row(model.shard.whole, 0, length, scored=scored) for _ in adapters]
    for n, (row, id) in enumerate(zip(step, adapters, strict=True)):
        row.query, row.blocks = replace(row.query, adapter=id), [16 * n + it for it in row.blocks]
        row.state = row.state and StateSlots(NO_STATE, n)
    message = pack(row_inputs(step, model.adapters.numbers))
    return model(unpack(message, torch.from_numpy(message).to(model.kernels.device))).cpu().chunk(len(adapters))


def assert_matches(logits, reference, model):
    prompt = prompt_row(model.shard.whole, 0, len(logits)).tokens
    torch.testing.assert_close(logits[:-1].log_softmax(-1), reference_logprobs(reference, prompt), atol=2e-4, rtol=0)


@pytest.fixture(scope="module")
def saved(tiny_model, tmp_path_factory):
    folders = {name: tmp_path_factory.mktemp(name) for name in "ab"}
    options = PATTERNS, {"target_modules": ["q_proj", "v_proj", "up_proj"], "layers_to_transform": [1], "r": 16}
    return folders, [save_adapter(it, tiny_model, **own) for it, own in zip(folders.values(), options, strict=True)]


@pytest.mark.parametrize("back_end", ["cpu", "torch", pytest.param("triton", marks=TRITON_MARKS)])
def test_rows_with_different_adapters_share_a_step_and_get_peft_s_results(tiny_model, saved, back_end):
    model = load(open_checkpoint(tiny_model), BACK_ENDS[back_end](torch.float32), **saved[0])
    a, base, b = logits_of(model, "a", "", "b", length=5)
    for logits, reference in zip((a, b), saved[1], strict=True):
        assert_matches(logits, reference, model)
    with saved[1][0].disable_adapter():
        assert_matches(base, saved[1][0], model)
    assert min((a - base).abs().max(), (b - base).abs().max()) > 0.05


@pytest.mark.parametrize(
    ("back_end", "dtype", "rounding"),
    [
        ("cpu", torch.float32, Quantize.NONE),
        ("cpu", torch.bfloat16, Quantize.NONE),
        ("cpu", torch.bfloat16, Quantize.INT8),
        pytest.param("triton", torch.bfloat16 if HAS_GPU else torch.float16, Quantize.NONE, marks=pytest.mark.slow),
    ],
)
def test_a_row_s_bits_depend_on_no_other_adapter(tiny_model, saved, back_end, dtype, rounding):
    checkpoint, folders = open_checkpoint(tiny_model), saved[0]
    asked, length = ("b", "", "a", "b"), 30 if back_end == "cpu" else 5
    model = load(checkpoint, BACK_ENDS[back_end](dtype), rounding, **folders)
    together = logits_of(model, *asked, length=length)
    for id, logits in zip(asked[:3], together, strict=False):
        alone = load(checkpoint, BACK_ENDS[back_end](dtype), rounding, **({id: folders[id]} if id else {}))
        assert torch.equal(logits, logits_of(alone, id, length=length)[0])
    last_only = logits_of(model, *asked, length=length, scored=False)
    assert torch.equal(torch.cat(last_only), torch.stack(together)[:, -1])
    exact = logits_of(
        load(open_checkpoint(tiny_model), BACK_ENDS["torch"](torch.float32), **folders), "a", length=length
    )
    assert (together[2] - exact[0]).norm() < 0.2 * (together[1] - exact[0]).norm()


@pytest.mark.parametrize("name", [it if it in QUICK else pytest.param(it, marks=pytest.mark.slow) for it in MODELS])
def test_every_linear_layer_of_a_family_takes_its_term(name, tmp_path):
    base = save_tiny(tmp_path / "base", **MODELS[name])
    options = {"target_modules": EVERY_LAYER} if name == "tied" else {}
    if MODELS[name]["kind"] == "nemotron_h":  # peft refuses its out_proj
        options = {"target_modules": ["in_proj", "q_proj", "o_proj", "up_proj", "down_proj"]}
    reference, checkpoint = save_adapter(tmp_path / "adapter", base, **options), open_checkpoint(base)
    for back_end in "cpu", "torch":
        model = load(checkpoint, BACK_ENDS[back_end](torch.float32), a=tmp_path / "adapter")
        assert_matches(logits_of(model, "", "a", length=70)[1], reference, model)  # past Phi-3's short context


@pytest.mark.parametrize("back_end", ["cpu", pytest.param("triton", marks=[*TRITON_MARKS, pytest.mark.slow])])
@pytest.mark.parametrize("name", ["gpt_oss", pytest.param("deepseek_v3", marks=pytest.mark.slow)])
def test_stacked_experts_take_their_terms(name, back_end, tmp_path):
    base, stacks = save_tiny(tmp_path / "base", **MODELS[name]), ["experts.gate_up_proj", "experts.down_proj"]
    targets = ["o_proj", "kv_b_proj"] if name == "deepseek_v3" else ["o_proj"]
    reference = save_adapter(tmp_path / "adapter", base, target_modules=targets, target_parameters=stacks)
    model = load(open_checkpoint(base), BACK_ENDS[back_end](torch.float32), a=tmp_path / "adapter")
    assert_matches(logits_of(model, "", "a", length=4)[1], reference, model)


class Whole:
    def __init__(self, tensor):
        self.read = lambda rows=ALL, columns=ALL: tensor[rows, columns]


@pytest.mark.parametrize("ranks", [2, 4])
def test_a_rank_s_share_of_a_term_is_its_share_of_the_whole_change(tiny_model, saved, ranks):
    checkpoint = open_checkpoint(tiny_model)
    adapter = open_adapter(str(saved[0]["a"]), checkpoint)
    changes = replace(checkpoint, tensors={f"{name}.weight": Whole(it.up @ it.down) for name, it in adapter.items()})
    for shard in (Shard(changes, rank, ranks) for rank in range(ranks)):
        for name in adapter:
            down, up = share(shard, adapter, name)
            torch.testing.assert_close(up @ down, shard.read(name).weight)
