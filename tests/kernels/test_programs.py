"""Programs of ops: what is fused, and that fusing changes no bit."""

import pytest
import torch

from nemo_inference.architecture import NormSpec
from nemo_inference.kernels.cpu import backend
from nemo_inference.kernels.fusion import fuse_all_reduces, fuse_norms, fuse_residuals
from nemo_inference.kernels.ops import Add, AllReduce, Linear, Norm, Program
from nemo_inference.model.lowering import lower_layers
from tests.support.shapes import all_logits, build, random_architecture, random_prompts

NORM = Norm("x", "normed", "norm", NormSpec("rms", 1e-5))


def kinds(program):
    return " ".join(type(op).__name__ for op in program.ops)


def test_one_rank_fuses_the_residual_and_several_add_it_after_their_all_reduce():
    alone, shared = (fuse_norms(fuse_residuals(lower_layers(random_architecture(0), range(1), n))) for n in (1, 2))
    assert kinds(alone) == "Linear Attention Linear Linear Linear"
    assert kinds(shared) == "Linear Attention Linear AllReduce Add Linear Linear AllReduce Add"


def test_a_gpu_fuses_an_all_reduce_with_the_add_and_the_norm_after_it():
    program = fuse_all_reduces(lower_layers(random_architecture(0), range(1), 2))
    assert kinds(program) == "Norm Linear Attention Linear AllReduceAdd Linear Linear AllReduceAdd"
    assert [op.output for op in program.ops[4::3]] == ["normed", "hidden"]
    read_again = Program((AllReduce("x", "x"), Add("x", "y"), NORM), "x", "normed")
    assert fuse_all_reduces(read_again) == read_again


@pytest.mark.parametrize(
    "program",
    [
        Program((NORM, Linear("normed", "a", "one"), Linear("normed", "b", "other")), "x", "b"),
        Program((NORM, Linear("normed", "y", "one")), "x", "normed"),
        Program((NORM, Linear("normed", "x", "one")), "x", "x"),
        Program((Linear("x", "y", "one"), Add("y", "x")), "x", "x"),
    ],
    ids=["two readers", "the caller reads it", "it would write its input", "it would add to its input"],
)
def test_a_buffer_that_is_needed_is_not_fused_away(program):
    assert fuse_norms(fuse_residuals(program)) == program


@pytest.mark.parametrize("seed", range(4))
def test_fusing_changes_no_bit_on_a_cpu(cpu_kernels, seed, monkeypatch):
    shape = random_architecture(seed)
    prompts = random_prompts(shape, [1, 40])
    fused = all_logits(build(cpu_kernels(torch.bfloat16), shape), prompts)
    for name in "fuse_norms", "fuse_residuals":
        monkeypatch.setattr(backend, name, lambda program: program)
    assert all(map(torch.equal, all_logits(build(cpu_kernels(torch.bfloat16), shape), prompts), fused))
