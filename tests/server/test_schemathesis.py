import subprocess
import sys

from tests.support.servers import in_process

CONFIG = """
# 504 is the right answer to a request whose own `timeout` is a nanosecond.
checks.not_a_server_error.expected-statuses = ["2xx", "4xx", "504"]

# These bodies have so many forms that covering each would take half as long again as all the other routes.
[[operations]]
include-path-regex = "^/v1/(responses|messages)"
phases.coverage.enabled = false
"""


def test_no_request_made_from_the_description_is_a_server_error(tiny_model, tmp_path):
    options = "--checks not_a_server_error --seed 1 --max-examples 25 --phases coverage,fuzzing --workers 1"
    options += " --generation-database none --suppress-health-check all --no-color"
    (tmp_path / "schemathesis.toml").write_text(CONFIG)
    with in_process(tiny_model, kv_cache_tokens=128) as server:
        line = [sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json", *options.split()]
        done = subprocess.run(line, capture_output=True, text=True, cwd=tmp_path)
        assert done.returncode == 0, done.stdout + done.stderr
        assert server.stats()["http_requests_total"] > 300
        assert server.stats()["generation_tokens_total"] > 0
