import json
import math
import re
import shutil
import socket
import subprocess
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlencode

import pytest
import yaml
from typer.main import get_command

from nemo_inference.cli.main import app
from nemo_inference.server.policy import Policy
from tests.support.servers import ServerClient, in_process, until

DEPLOY = Path(__file__).parents[2] / "deploy"
DASHBOARD = json.loads((DEPLOY / "grafana.json").read_text())
QUERIES = [target["expr"] for panel in DASHBOARD["panels"] for target in panel["targets"]]


def test_the_dashboard_names_only_metrics_that_the_server_has(tiny):
    tiny.ok("GET", "/health")
    until(lambda: tiny.stats()["http_requests_total"])
    served = set(re.findall(r"^(\w+){", tiny.ok("GET", "/metrics").data.decode(), re.MULTILINE))
    assert set() < set(re.findall(r"nemo_inference_\w+", json.dumps(DASHBOARD))) <= served


def test_the_pod_and_the_image_use_real_options_and_routes_and_leave_time_to_stop(tiny):
    pod = next(yaml.safe_load_all((DEPLOY / "kubernetes.yaml").read_text()))["spec"]["template"]["spec"]
    [container] = pod["containers"]
    command = get_command(app).commands[container["args"][0]]
    options = command.make_context("serve", container["args"][1:]).params
    variables = re.findall(r"(NEMO_INFERENCE_\w+)=", (DEPLOY / "Dockerfile").read_text())
    assert {*variables, *(it["name"] for it in container["env"])} <= {it.envvar for it in command.params}
    assert container["ports"][0]["containerPort"] == options["port"]
    for probe in "startupProbe", "livenessProbe", "readinessProbe":
        tiny.ok("GET", container[probe]["httpGet"]["path"])
    pause = int(container["lifecycle"]["preStop"]["exec"]["command"][1])
    assert pod["terminationGracePeriodSeconds"] >= pause + options["shutdown_grace"] + 10


@contextmanager
def prometheus(target, folder):
    if not shutil.which("prometheus"):
        pytest.skip("needs prometheus on PATH")
    job = {"job_name": "test", "scrape_interval": "1s", "static_configs": [{"targets": [target]}]}
    (folder / "prometheus.yml").write_text(yaml.safe_dump({"scrape_configs": [job]}))
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    line = ["prometheus", "--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address={address}"]
    client = ServerClient(f"http://{address}")

    def query(text):
        data = client.ok("GET", f"/api/v1/query?{urlencode({'query': text})}").json["data"]
        return [float(series["value"][1]) for series in data["result"]]

    with subprocess.Popen(line, cwd=folder, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert any("ready to receive" in it for it in process.stderr)
            yield query
        finally:
            process.kill()


@pytest.mark.slow
def test_prometheus_scrapes_without_a_key_and_answers_every_query_of_the_dashboard(tiny_model, tmp_path):
    policy, text = Policy(("key",), public_metrics=True), "the fox and a dog " * 12
    with (
        in_process(tiny_model, policy=policy, served_model_name="team/tiny") as server,
        prometheus(server.url.removeprefix("http://"), tmp_path) as query,
    ):
        body = {"prompt": text, "max_tokens": 60, "temperature": 0, "ignore_eos": True, "logit_bias": {"5": 100}}

        def filled(expression, model="team/tiny"):
            return query(expression.replace("$model", model).replace("$__rate_interval", "5m"))

        until(lambda: query("up == 1"))
        for rounds in 1, 2:
            assert server.request("POST", "/v1/completions", body, Authorization="Bearer key").status == 200
            assert server.request("POST", "/v1/completions", body).status == 401
            until(lambda rounds=rounds: query('nemo_inference_http_requests_total{status="401"}') == [rounds])
        assert query("nemo_inference_generation_tokens_total") == [120]
        for expression in QUERIES:
            values, may_be_zero = filled(expression), re.search("num_requests|usage|preemptions|retries", expression)
            assert values, expression
            assert all(map(math.isfinite, values)), expression
            assert may_be_zero or max(values) > 0, expression
            assert filled(expression, "another") == []
