import json
import sqlite3
from contextlib import closing
from pathlib import Path

from nemo_inference.checkpoints.fingerprint import model_fingerprint
from nemo_inference.checkpoints.formats import open_checkpoint

FIXTURES = Path(__file__).parents[1] / "fixtures"
MODEL = str(FIXTURES / "nemo/mcore_llama_torch_dist.nemo")


def stored_in_version_1():
    with closing(sqlite3.connect(f"file:{FIXTURES}/jobs/1/results.jsonl.progress?immutable=1", uri=True)) as database:
        [[start]] = database.execute("SELECT value FROM notes WHERE name = 'start'")
    return json.loads(start)[1][0]


def test_every_key_that_version_1_stored_is_still_computed_with_the_same_value():
    assert stored_in_version_1().items() <= model_fingerprint(open_checkpoint(MODEL), None).items()
