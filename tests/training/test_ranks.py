"""Updates and `--tp-invariant` on several ranks."""

from pathlib import Path

import pytest
import torch

from nemo_inference.checkpoints.random_weights import SHAPES, llama_shape
from nemo_inference.errors import StartupError
from nemo_inference.model.tp_invariance import with_segments
from tests.checkpoints.builders import sentencepiece_model
from tests.support.adapters import save_adapter
from tests.support.backends import HAS_GPU
from tests.support.families import ALL
from tests.support.forks import on_ranks
from tests.support.models import save_tiny
from tests.training import ranks
from tests.training.test_updates import fresh, save_changed

FIXTURES = Path(__file__).parents[1] / "fixtures" / "megatron"
TP2, PP2, EP2 = ({f"{kind}_model_parallel_size": 2} for kind in ("tensor", "pipeline", "expert"))
EIGHT = {"num_attention_heads": 8, "num_key_value_heads": 8, "intermediate_size": 256}
BIASED = EIGHT | {"num_key_value_heads": 2, "attention_bias": True, "mlp_bias": True}
INVARIANT = {"tp_invariant": True}
STACKED_EXPERTS = {"target_modules": ["o_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


def gpt_run(folder, name, trainers, **options):
    (tokenizer := folder / "tokenizer.model").write_bytes(sentencepiece_model())
    checkpoint = FIXTURES / f"{name}_torch_dist" / "iter_0000007"
    return 2, ranks.update_from_gpt_model, name, str(checkpoint), str(tokenizer), trainers, options


@pytest.fixture(scope="module")
def biased(tmp_path_factory):
    """A model, and an adapter that names it as its base."""
    model = save_tiny(tmp_path_factory.mktemp("biased"), **BIASED)
    save_adapter(adapter := str(tmp_path_factory.mktemp("adapter")), model)
    return model, adapter


@pytest.mark.parametrize("which", [0, 1], ids=["base", "adapter"])
def test_tp_invariant_changes_only_the_last_bits(biased, which):
    found = (fresh(biased[which], **options) for options in (INVARIANT, {}))
    ours, theirs = (it[0][0]["logprobs"]["token_logprobs"] for it in found)
    assert ours != theirs
    assert ours == pytest.approx(theirs, abs=1e-4)


def test_tp_invariant_refuses_a_size_that_its_tree_cannot_have():
    assert with_segments(SHAPES["llama-3-70b"], 4).sum_segments == 8
    assert with_segments(llama_shape(1, 576, 9, 3, 1536), 3).sum_segments == 3
    with pytest.raises(StartupError, match="sizes 1, 2, 4, 8, and not 16"):
        with_segments(SHAPES["llama-3-70b"], 16)


@pytest.mark.slow
def test_a_live_gpt_model_on_two_ranks_gives_the_answers_of_its_checkpoint(tmp_path):
    runs = [
        gpt_run(tmp_path, "llama", [PP2, TP2], tensor_parallel=2),
        gpt_run(tmp_path, "mixtral", [EP2, TP2], tensor_parallel=2, expert_parallel=True),
        gpt_run(tmp_path, "llama", [TP2], pipeline_parallel=2),
        gpt_run(tmp_path, "llama", [TP2], tensor_parallel=2, quantize="int8"),
    ]
    assert len(on_ranks(*runs)) == len(runs)  # the ranks compare the answers themselves


@pytest.mark.slow
def test_updates_cross_layouts(tmp_path):
    old = save_tiny(tmp_path / "old")
    _, new = save_changed(old, tmp_path / "new")
    layouts = [{"pipeline_parallel": 2}, {"data_parallel": 2}, {"tensor_parallel": 2, **INVARIANT}]
    found = on_ranks(
        *((2, ranks.update_from_rank_0, old, new, layout) for layout in layouts),
        *((1, ranks.answers_of, [new, old], options) for options in ({}, INVARIANT)),
    )
    assert found[:3] == [found[3], found[3], found[4]]


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"dtype": "bfloat16"}, {"quantize": "int8"}, {"quantize": "int4"}], ids=str)
def test_tp_invariant_agrees_at_every_size(biased, options):
    one, *others = on_ranks(*((size, ranks.answers_of, biased, INVARIANT | options) for size in (1, 2, 4, 8)))
    assert others == [one] * 3


@pytest.mark.slow
def test_tp_invariant_agrees_for_each_kind_of_layer_and_is_needed(tmp_path):
    names = "olmo2", "pythia", "qwen2_moe", "gemma4_moe", "gpt_oss", "deepseek_v3", "qwen3_next"
    models = [save_tiny(tmp_path / name, **ALL[name]) for name in (*names, "nemotron_3 with latent experts")]
    save_adapter(adapter := str(tmp_path / "adapter"), models[4], **STACKED_EXPERTS)
    models.append(adapter)
    runs = [(size, ranks.answers_of, models, options) for options in (INVARIANT, {}) for size in (1, 2)]
    one, two, plain, plain_two = on_ranks(*runs)
    assert one == two
    for ours, theirs, other in zip(one, plain, plain_two, strict=True):
        assert theirs != other
        scores = [it[0][0]["logprobs"]["token_logprobs"] for it in (ours, theirs)]
        assert scores[0] == pytest.approx(scores[1], abs=1e-3)


@pytest.mark.slow
@pytest.mark.skipif(HAS_GPU, reason="the ranks meet over gloo, in Triton's interpreter")
def test_tp_invariant_agrees_in_triton(tmp_path):
    dense = save_tiny(tmp_path / "dense", **BIASED | EIGHT, num_hidden_layers=1)
    experts = save_tiny(tmp_path / "experts", **ALL["qwen2_moe"])
    save_adapter(adapter := str(tmp_path / "adapter"), dense)
    runs = [(size, ranks.triton_logits, dense, "float16", True, adapter) for size in (1, 2, 4, 8)]
    runs += [(size, ranks.triton_logits, experts, "float32", True) for size in (1, 2)]
    *sizes, one, two, plain = on_ranks(*runs, (2, ranks.triton_logits, dense, "float16", False, adapter))
    assert (sizes, one) == ([sizes[0]] * 4, two)
    assert plain != sizes[0]
    torch.testing.assert_close(torch.tensor(plain), torch.tensor(sizes[0]), atol=0.02, rtol=0)
