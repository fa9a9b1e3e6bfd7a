"""NeMo's checkpoints, and the check of a server against the replies that NeMo gave."""

import json
import tarfile
from pathlib import Path

import numpy as np

from tests.support.servers import together

FIXTURES = Path(__file__).parents[1] / "fixtures/nemo"
NAMES = sorted(path.name.removesuffix(".expected.json") for path in FIXTURES.glob("*.expected.json"))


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
            _assert_row(server.frontend.tokenizer, case["request"], reply, expected, row)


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


def assert_gives_its_recordings(server, model):
    assert_gives_recordings(server, Path(model).stem)
