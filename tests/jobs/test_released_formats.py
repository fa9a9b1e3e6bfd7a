import json
import shutil
import tarfile
from pathlib import Path

import yaml

from nemo_inference.server.policy import Policy
from tests.support.batches import choices, ended, lines, seeded
from tests.support.jobs import job
from tests.support.servers import in_process

FIXTURES = Path(__file__).parents[1] / "fixtures"
MODEL = FIXTURES / "nemo/mcore_llama_torch_dist.nemo"
OFFLINE_SEED = 1503318238


def test_jobs_in_format_1_are_read_and_finished(tmp_path):
    folder = shutil.copytree(FIXTURES / "jobs/1", tmp_path / "1")
    prompts, results = folder / "prompts.jsonl", folder / "results.jsonl"
    asked, begun = list(map(json.loads, prompts.read_text().splitlines())), results.read_text()
    options = "-i", prompts, "-o", results, "--temperature", 0.9, "--kernels", "cpu", "--threads", 1
    with job([{}], "generate", MODEL, *options) as ranks:
        assert ranks.codes() == [0]
        assert f"3 of 6 lines are done already; the seed is {OFFLINE_SEED}" in ranks.log()
    assert results.read_text().startswith(begun)

    with in_process(MODEL, policy=Policy(("other", "fixture-key")), state_dir=folder / "state", threads=1) as server:
        api = server.openai().with_options(api_key="fixture-key")
        resumed, completed = (ended(api, batch) for batch in api.batches.list())
        assert [line["custom_id"] for line in lines(api, completed.output_file_id)] == ["r0"]
        assert [line["response"]["status_code"] for line in lines(api, completed.error_file_id)] == [400]
        assert (resumed.status, resumed.request_counts.completed) == ("completed", 6)
        assert server.engine.buffer.counts().new_tokens == 4 * 3

        def texts(seed, **fields):
            replies = (api.post("/completions", body=body | fields, cast_to=object) for body in seeded(asked, seed))
            return [reply["choices"][0]["text"] for reply in replies]

        assert [line[0]["text"] for _, line in choices(api, resumed)] == texts(resumed.seed)
        assert [json.loads(line)["text"] for line in results.read_text().splitlines()] == texts(
            OFFLINE_SEED, temperature=0.9
        )


def test_jobs_in_format_1_refuse_the_same_weights_in_another_shape(tmp_path):
    folder, model = shutil.copytree(FIXTURES / "jobs/1", tmp_path / "1"), tmp_path / "model"
    with tarfile.open(MODEL) as archive:
        archive.extractall(model, filter="data")
    config = yaml.safe_load((file := model / "model_config.yaml").read_text())
    file.write_text(yaml.safe_dump(config | {"layernorm_epsilon": 0.01, "rotary_base": 77}))
    refusal = "it was begun on another model, which differs in its norm epsilon, rotary frequencies"

    begun = (results := folder / "results.jsonl").read_text()
    options = "-i", folder / "prompts.jsonl", "-o", results, "--temperature", 0.9, "--kernels", "cpu", "--threads", 1
    with job([{}], "generate", model, *options) as ranks:
        assert ranks.codes() == [1]
        assert f"{refusal}. To start again" in ranks.log()
    assert results.read_text() == begun

    with in_process(model, policy=Policy(("fixture-key",)), state_dir=folder / "state", threads=1) as server:
        held, _ = server.openai().with_options(api_key="fixture-key").batches.list()
        [error] = held.errors.data
        assert (held.status, error.code, error.message.partition(";")[0]) == ("in_progress", "model_changed", refusal)
        assert server.engine.buffer.counts().new_tokens == 0
