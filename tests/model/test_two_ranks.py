import pytest
import torch

from tests.support.families import EXPERTS, HYBRID
from tests.support.models import FAMILIES, assert_matches_transformers, load_reference, reference_greedy, save_tiny
from tests.support.pairs import check_on_two_ranks
from tests.support.servers import command


def test_each_family_matches_transformers_on_two_ranks(tmp_path):
    # Two of them have one key-value head, which both ranks then hold.
    models = FAMILIES | {
        "gpt-oss": EXPERTS["gpt_oss"],
        "qwen3.5": HYBRID["qwen3_5"],
        "deepseek, expert-parallel": EXPERTS["deepseek_v3"],
    }
    folders = [save_tiny(tmp_path / family, **options) for family, options in models.items()]
    check_on_two_ranks(assert_matches_transformers, folders)


@pytest.mark.gpu
@pytest.mark.parametrize("ranks", [1, 2])
def test_gpu_ranks_give_transformers_greedy_tokens(tiny_model, ranks):
    if torch.cuda.device_count() < ranks:
        pytest.skip(f"needs {ranks} GPUs")
    with command(tiny_model, "--tensor-parallel", ranks) as server:
        reply = server.generate([5, 6, 7], greedy=True, tokens_to_generate=24)
        assert "on cuda" in "".join(server.log)
    assert reply["token_ids"] == [reference_greedy(load_reference(tiny_model), [5, 6, 7], 24)]
