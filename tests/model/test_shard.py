import os
import socket
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from nemo_inference.checkpoints.huggingface import weights
from nemo_inference.checkpoints.huggingface.reader import open_checkpoint
from nemo_inference.checkpoints.huggingface.weights import StoredMatrix
from nemo_inference.checkpoints.layout import slots
from nemo_inference.checkpoints.names import QKV, layer_prefix
from nemo_inference.errors import StartupError
from nemo_inference.kernels.reference import TorchKernels
from nemo_inference.model.shard import Shard
from nemo_inference.model.tensor_parallel import TensorParallelGroup
from nemo_inference.parallel import Layout
from nemo_inference.runner.stage import Pipe
from tests.support.models import DISTILGPT2
from tests.support.servers import together
from tests.support.shapes import build, random_architecture


def test_each_rank_reads_only_its_own_shard(tiny_model, monkeypatch):
    checkpoint, counts = open_checkpoint(tiny_model), []

    def counting(read):
        def counted(*arguments):
            counts[-1] += (part := read(*arguments)).numel()
            return part

        return counted

    monkeypatch.setattr(StoredMatrix, "read", counting(StoredMatrix.read))
    monkeypatch.setattr(weights, "gather", counting(weights.gather))
    for rank, size in (0, 1), (0, 2), (1, 2):
        counts.append(0)
        shard = Shard(checkpoint, rank, size)
        for slot in filter(lambda slot: slot.columns, slots(shard.architecture)):
            shard.read(slot.name.removesuffix(slot.ending))
    whole, first, second = counts
    assert first + second == whole
    assert first - second == 2 * 48  # the odd row of the vocabulary, in the embedding and the output layer


def test_a_size_that_cannot_split_the_model_is_refused_with_those_that_can():
    with pytest.raises(StartupError, match=r"--tensor-parallel 5 .* the sizes that can are 1, 2, 3, 4, 6, 12$"):
        open_checkpoint(DISTILGPT2).architecture.shard(5)


def test_four_ranks_share_out_the_queries_of_two_groups_and_copy_their_keys_and_values(tiny_model):
    checkpoint, stored = open_checkpoint(tiny_model), load_file(f"{tiny_model}/model.safetensors")
    query, key, value = (stored[f"model.layers.0.self_attn.{name}_proj.weight"].split(12) for name in "qkv")
    for rank in range(4):
        weight = Shard(checkpoint, rank, 4).read(layer_prefix(0) + QKV).weight
        assert torch.equal(weight, torch.cat([query[rank], key[rank // 2], value[rank // 2]]))


def thread_group(store, rank, size):
    group, gloo = dist.ProcessGroup(store, rank, size), dist.ProcessGroupGloo(store, rank, size)
    group._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, gloo)
    return group


@pytest.mark.parametrize("width", [6, 5], ids=["in shares", "whole"])
def test_every_rank_of_a_stage_gets_the_whole_hidden_state(width, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))
    monkeypatch.setattr(dist.distributed_c10d, "get_global_rank", lambda group, rank: rank)  # there is no world
    store, hidden = dist.HashStore(), torch.arange(3.0 * width).view(3, width)

    def take_part(rank):
        _, stage, tp_rank = place = Layout(2, 2).coordinates(rank)
        tp_group = TensorParallelGroup(thread_group(dist.PrefixStore(f"tp {stage}", store), tp_rank, 2))
        group = thread_group(dist.PrefixStore(f"pp {tp_rank}", store), stage, 2)
        pipe = Pipe(SimpleNamespace(coordinates=place, device=hidden.device), group, tp_group)
        return pipe.receive(3, width).tolist() if stage else pipe.send(hidden)

    assert together(take_part, range(4))[2:] == [hidden.tolist()] * 2


@pytest.mark.parametrize("rows", [1, 3000], ids=["gathered", "scattered"])
def test_a_sum_across_ranks_is_in_rank_order_whatever_its_size(rows, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))
    store = dist.HashStore()
    parts = torch.randn(4, rows, 48, generator=torch.Generator().manual_seed(0))

    def all_reduce(rank):
        TensorParallelGroup(thread_group(store, rank, 4)).all_reduce(mine := parts[rank].clone())
        return mine

    expected = parts[0] + parts[1] + parts[2] + parts[3]
    assert not torch.equal(expected, parts[3] + parts[2] + parts[1] + parts[0])
    assert all(torch.equal(total, expected) for total in together(all_reduce, range(4)))


def test_transformer_engine_s_variables_neither_stop_a_load_nor_change(monkeypatch):
    monkeypatch.setenv("NVTE_FUSED_ATTN", "0")  # as in NeMo's recipes
    monkeypatch.delenv("NVTE_FLASH_ATTN", raising=False)
    build(TorchKernels(torch.float32, torch.device("cpu")), random_architecture(0))
    assert (os.environ["NVTE_FUSED_ATTN"], os.environ.get("NVTE_FLASH_ATTN")) == ("0", None)
