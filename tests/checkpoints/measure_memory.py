"""Prints each rank's peak memory when it serves a generated archive of 4 GiB. It needs 9 GiB of scratch space.

.venv/bin/python -m tests.checkpoints.measure_memory
"""

import math
import re
import shutil
import tempfile
import time
from pathlib import Path

import torch

from nemo_inference.checkpoints.formats import open_checkpoint
from nemo_inference.checkpoints.layout import parameters, slots
from nemo_inference.checkpoints.nemo import names
from nemo_inference.checkpoints.nemo.config import describe
from nemo_inference.checkpoints.nemo.writer import write_nemo
from tests.checkpoints import builders as build
from tests.checkpoints.recordings import fixture
from tests.support.servers import command

SAVED_RANKS = 4
CONFIG = {
    "num_layers": 40,
    "hidden_size": 2048,
    "ffn_hidden_size": 5632,
    "num_attention_heads": 16,
    "position_embedding_type": "rope",
    "bias": False,
    "tensor_model_parallel_size": SAVED_RANKS,
    "tokenizer": {"library": "huggingface", "type": "openai-community/gpt2"},
}


def legacy_archive(folder):
    shard = describe(build.CONFIG | CONFIG, 50688).architecture.shard(SAVED_RANKS)
    values = (torch.randn(shard.vocab_size * shard.hidden_size) * 0.02).bfloat16()
    build.start(folder, **CONFIG)
    for rank in range(SAVED_RANKS):
        state = {
            "model.language_model." + names.legacy(slot.name): values[: math.prod(slot.shape)].view(slot.shape).clone()
            for slot in slots(shard)
        }
        (folder / f"mp_rank_{rank:02}").mkdir()
        torch.save(state, folder / f"mp_rank_{rank:02}/model_weights.ckpt")
    archive = build.pack(folder)
    shutil.rmtree(folder)
    return archive


def peaks(model, ranks):
    """Each rank's peak in MiB once it has answered, and the seconds until it was ready."""
    start = time.monotonic()
    with command(model, "--tensor-parallel", ranks, "--kernels", "cpu", "--kv-cache-tokens", 64) as server:
        seconds, leader = time.monotonic() - start, server.process.pid
        server.generate("the", tokens_to_generate=2)
        pids = [leader, *Path(f"/proc/{leader}/task/{leader}/children").read_text().split()]
        statuses = [Path(f"/proc/{pid}/status").read_text() for pid in pids]
    return [int(re.search(r"VmHWM:\s*(\d+)", status)[1]) >> 10 for status in statuses], round(seconds)


def main():
    with tempfile.TemporaryDirectory() as scratch:
        legacy, mcore = legacy_archive(Path(scratch, "legacy")), Path(scratch, "mcore.nemo")
        write_nemo(checkpoint := open_checkpoint(str(legacy)), mcore)
        for ranks in 1, 2:
            values = parameters(checkpoint.architecture.shard(ranks))
            print(f"{ranks} rank(s), each with {2 * values >> 20} MiB of weights")
            for archive in fixture("legacy_gpt_tp2"), legacy, mcore:
                most, seconds = peaks(archive, ranks)
                print(f"  {archive.name}, {archive.stat().st_size >> 20} MiB: {most} MiB, ready in {seconds} s")


if __name__ == "__main__":
    main()
