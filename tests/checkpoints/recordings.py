"""NeMo's checkpoints, and the check of a server against the replies that NeMo gave.

As a program, it checks them all on two ranks.
"""

import json
import multiprocessing
import sys
import tarfile
from pathlib import Path

import numpy as np
import torch.distributed as dist

from nemo_inference.server.serving import load
from nemo_inference.settings import KernelChoice, Settings
from tests.support.servers import in_process, together

FIXTURES = Path(__file__).parents[1] / "fixtures/nemo"
NAMES = sorted(path.name.removesuffix(".expected.json") for path in FIXTURES.glob("*.expected.json"))
SMALL = {"kv_cache_tokens": 1024, "max_batch_size": 12, "max_queue": 0, "batch_wait_ms": 50, "threads": 1}


def fixture(name):
    return FIXTURES / name if (FIXTURES / name).is_dir() else FIXTURES / f"{name}.nemo"


def unpack(name, folder):
    with tarfile.open(fixture(name)) as archive:
        archive.extractall(folder, filter="data")
    return folder


def assert_gives_recordings(server, name):
    cases = [case for case in json.loads((FIXTURES / f"{name}.expected.json").read_text()) if "route" not in case]
    assert len(cases) == 10
    replies = together(lambda case: server.ok("PUT", "/generate", case["request"]).json, cases)
    for case, reply in zip(cases, replies, strict=True):
        expected = case["response"]
        assert reply.keys() == expected.keys()
        assert len(reply["sentences"]) == len(case["request"]["sentences"])
        for row in range(len(reply["sentences"])):
            _assert_row(server.service.tokenizer, case["request"], reply, expected, row)


def _assert_row(tokenizer, request, reply, expected, row):
    """NeMo runs every row of a list to the longest one's end. We end each where it would end alone."""
    prompt = len(tokenizer.encode(request["sentences"][row])) + request.get("add_BOS", False)
    count = min(len(expected["token_ids"][row]), prompt + request["tokens_to_generate"])
    for field in "token_ids", "tokens", "offsets":
        assert reply[field][row] == expected[field][row][:count]
    assert tokenizer.decode(expected["token_ids"][row]) == expected["sentences"][row]
    assert reply["sentences"][row] == tokenizer.decode(expected["token_ids"][row][:count])
    if expected["logprob"] is None:
        assert reply["logprob"] is None
    else:
        np.testing.assert_allclose(reply["logprob"][row], expected["logprob"][row][: count - 1], atol=1e-4, rtol=0)
    if "full_logprob" in expected:  # NeMo's rows also have the padded ids
        real = np.array(expected["full_logprob"][row])[:, : tokenizer.size]
        np.testing.assert_allclose(reply["full_logprob"][row], real, atol=1e-4, rtol=0)


def _run_rank(rank, store):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    for name in NAMES:
        if rank:
            load(Settings(str(fixture(name)), kernels=KernelChoice.CPU, tensor_parallel=2, **SMALL))[1].follow()
        else:
            with in_process(fixture(name), tensor_parallel=2, **SMALL) as server:
                assert_gives_recordings(server, name)
            server.runner.ranks.send_stop()
            print(name, flush=True)
        parallel_state.destroy_model_parallel()


if __name__ == "__main__":
    from megatron.core import parallel_state

    # Forked, so that the imports are paid for once.
    ranks = [multiprocessing.get_context("fork").Process(target=_run_rank, args=(n, sys.argv[1])) for n in range(2)]
    for process in ranks:
        process.start()
    ranks[0].join()
    ranks[1].join(0 if ranks[0].exitcode else None)
    ranks[1].kill()
    sys.exit(ranks[0].exitcode or ranks[1].exitcode)
