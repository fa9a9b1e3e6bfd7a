import base64
import json
import os
import re
import select
import signal
import sys
from pathlib import Path

from tests.compat.recordings import FIXTURES, LLAMA, ROOT, close_to, recorded
from tests.support.jobs import ONE_TASK_IN_ENROOT
from tests.support.servers import PATIENCE, ServerClient, command, together


def assert_stops_every_rank(server, number):
    process = server.process
    [worker] = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
    pidfd = os.pidfd_open(int(worker))
    process.send_signal(number)
    assert process.wait(PATIENCE) == 0
    assert select.select([pidfd], [], [], 0)[0]
    server.reader.join(PATIENCE)
    assert "Traceback" not in "".join(server.log)


def test_a_nemo_script_generates_and_predicts_on_every_rank_and_then_serves(tmp_path):
    (lone, lone_reply), (request, expected), *_ = recorded(LLAMA)
    program = [sys.executable, Path(__file__).with_name("nemo_script.py")]
    environment = os.environ | ONE_TASK_IN_ENROOT
    with command(LLAMA, tmp_path, *request["sentences"], program=program, port=(), env=environment) as server:
        assert together(lambda _: server.ok("PUT", "/generate", lone).json, range(4)) == [lone_reply] * 4
        assert_stops_every_rank(server, signal.SIGINT)
    got, on_rank_1 = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    assert got == on_rank_1
    assert got["error"].startswith("inputs[0]: the token id 999")
    assert got["method"]["token_ids"] == got["function"]["token_ids"]
    scores = [row for batch in got["scores"] for row in batch["logprob"]]
    assert len(scores) == 3
    for n, ids in enumerate(got["function"]["token_ids"]):  # NeMo ran the shorter rows on to the longest's length
        assert (ids, len(ids)) == (expected["token_ids"][n][: len(ids)], len(scores[n]) + 6)
        assert got["function"]["logprob"][n][: len(ids) - 1] == close_to(expected["logprob"][n][: len(ids) - 1])
        assert scores[n] == close_to(expected["logprob"][n][: len(scores[n])])


def test_the_script_serves_a_checkpoint_of_two_stages_on_two_ranks(tmp_path):
    archive = FIXTURES / "legacy_gpt_pp2.nemo"
    line = (
        f"gpt_model_file={archive} pipeline_model_parallel_split_rank=0 server=True tensor_model_parallel_size=2 "
        "pipeline_model_parallel_size=1 trainer.precision=32 trainer.devices=2 trainer.num_nodes=1 web_server=True "
        "trainer.accelerator=cpu web_port=0"
    )
    program = [sys.executable, ROOT / "scripts" / "megatron_gpt_eval.py"]
    with command(*line.split(), program=program, port=["++port=0"], cwd=tmp_path) as server:
        request, expected = recorded(archive)[0]
        assert server.ok("PUT", "/generate", request).json == expected
        assert server.complete("Each", model="any name", max_tokens=1)["choices"][0]["tokens"]
        [page] = map(ServerClient, re.findall(r"the page is at (\S+)", "".join(server.log)))
        login = {"Authorization": "Basic " + base64.b64encode(b"test:test2").decode()}
        assert [page.request("GET", "/", **given).status for given in ({}, login)] == [401, 200]
        assert page.request("PUT", "/generate", request, **login).json == expected
        assert_stops_every_rank(server, signal.SIGTERM)
    assert "".join(server.log).count("host=0.0.0.0 serves every network interface") == 1
    assert not list(tmp_path.iterdir())
