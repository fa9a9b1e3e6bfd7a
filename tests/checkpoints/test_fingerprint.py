import json
import sqlite3
from contextlib import closing
from pathlib import Path

from nemo_inference.checkpoints.fingerprint import model_fingerprint, shape_fingerprint
from nemo_inference.checkpoints.formats import open_checkpoint
from nemo_inference.jobs.fingerprint import Fingerprint
from tests.support.shapes import random_architecture

FIXTURES = Path(__file__).parents[1] / "fixtures"
MODEL = str(FIXTURES / "nemo/mcore_llama_torch_dist.nemo")


def stored_in_version_1():
    with closing(sqlite3.connect(f"file:{FIXTURES}/jobs/1/results.jsonl.progress?immutable=1", uri=True)) as database:
        [[start]] = database.execute("SELECT value FROM notes WHERE name = 'start'")
    return json.loads(start)[1][0]


def test_every_key_that_version_1_stored_is_still_computed_with_the_same_value():
    assert stored_in_version_1().items() <= model_fingerprint(open_checkpoint(MODEL), None).items()


def test_the_keys_of_later_options_stay_as_they_were_first_stored():
    stored = {key for seed in range(26) for key in shape_fingerprint(random_architecture(seed))}
    later = """
        logit_scale logit_soft_cap pre_norms post_norms parallel residual_scale output_scale attention.rotary.magnitude
        attention.scale attention.norms_span_heads attention.value_norm attention.soft_cap attention.sinks
        attention.query_scaling attention.query_scaling.beta attention.query_scaling.period attention.latent
        attention.latent.query_rank attention.latent.kv_rank attention.latent.value_size attention.latent.norm.kind
        attention.latent.norm.epsilon attention.latent.norm.plus_one experts experts.num_experts experts.shared
        experts.shared.intermediate_size experts.shared.activation experts.shared.gated experts.shared.bias
        experts.shared_gate experts.branch_norms experts.router.top_k experts.router.scoring experts.router.normalize
        experts.router.scale experts.router.expert_scales experts.router.bias experts.router.selection_bias
        experts.router.groups experts.router.top_groups experts.latent_size attention attention.output_gate mlp
        recurrence recurrence.kind recurrence.num_heads recurrence.num_groups recurrence.key_size recurrence.head_size
        recurrence.conv_size recurrence.conv_bias recurrence.bias
    """
    assert stored - stored_in_version_1().keys() == set(later.split())


def test_a_job_resumes_with_a_longer_context_and_not_with_a_shorter_one():
    old = Fingerprint(stored_in_version_1(), {})
    longer, shorter = (Fingerprint(old.model | {"context length": size}, {}) for size in (10**6, 1))
    assert old.refusal(longer) is None
    assert old.refusal(shorter).endswith("differs in its context length")


def test_only_a_job_from_before_llama_3_1_s_further_end_tokens_may_gain_some():
    old, now = {"end tokens": [2]}, Fingerprint({"end tokens": [2, 8], "sampling defaults": {}}, {})
    assert Fingerprint(old, {}).refusal(now) is None
    assert "end tokens" in Fingerprint({"end tokens": [3]}, {}).refusal(now)
    assert "end tokens" in Fingerprint(now.model | old, {}).refusal(now)


def test_a_job_resumes_with_a_further_adapter_but_not_without_one_of_its_own():
    base, adapted = Fingerprint({"adapter": None}, {}), Fingerprint({"adapter": None, "adapter sql": "digest"}, {})
    assert base.refusal(adapted) is None
    assert adapted.refusal(base).endswith("differs in its adapter sql")
