import json
import os
import signal
import socket
import subprocess
import sys

import pytest
from typer.main import get_command
from typer.testing import CliRunner

from nemo_inference import __version__
from nemo_inference.cli.main import app
from nemo_inference.server.app import create_app
from nemo_inference.server.listener import Listener
from nemo_inference.server.policy import Policy
from tests.support.servers import PATIENCE, SERVE, ServerClient, listening

COMMANDS = get_command(app).commands


def test_the_command_and_the_route_give_the_version(tiny):
    assert CliRunner().invoke(app, ["--version"]).stdout == f"nemo-inference {__version__}\n"
    assert tiny.ok("GET", "/version").json == {"version": __version__}


@pytest.mark.parametrize("name", COMMANDS)
def test_help_spells_every_option_out_at_80_columns(name):
    text = CliRunner().invoke(app, [name, "--help"], env={"COLUMNS": "80"}).stdout
    words = {word.strip(",") for word in text.split()}
    spellings = {it for option in COMMANDS[name].params for it in option.opts + option.secondary_opts if it[0] == "-"}
    assert {"--log-format", "--log-level"} <= spellings <= words


def test_an_early_port_answers_livez_and_refuses_the_rest_until_the_app_takes_it(tiny):
    listener = Listener("127.0.0.1", 0)
    listener.listen_while_loading()
    client = ServerClient(listener.url)
    assert [client.request("GET", path).status for path in ("/livez", "/health", "/v1/models")] == [200, 503, 503]
    reply = client.request("POST", "/v1/completions", {"prompt": "a" * (8 << 20)})
    assert (reply.status, reply.json["error"]["code"], reply.headers["Retry-After"]) == (503, "loading", "5")
    with listening(listener, create_app(tiny.frontend, Policy())):
        assert [client.request("GET", path).status for path in ("/livez", "/health", "/v1/models")] == [200] * 3


def test_a_server_with_a_container_s_settings_is_alive_before_it_is_ready_and_logs_only_json(tiny_model):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    settings = {"PORT": str(port), "LISTEN_WHILE_LOADING": "1", "LOG_FORMAT": "json", "MAX_QUEUE": "8"}
    environment = os.environ | {f"NEMO_INFERENCE_{name}": value for name, value in settings.items()}
    client = ServerClient(f"http://127.0.0.1:{port}")
    with subprocess.Popen([*SERVE, tiny_model], stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            log = map(json.loads, process.stderr)
            assert next(log)["message"] == f"loading {tiny_model}"
            assert [client.request("GET", path).status for path in ("/livez", "/health")] == [200, 503]
            next(entry for entry in log if entry["message"].startswith("ready at"))
            client.ok("POST", "/v1/completions", {"prompt": [5], "max_tokens": 2, "ignore_eos": True})
            request = {"level": "info", "route": "/v1/completions", "status": 200, "tokens_out": 2}
            assert request.items() <= next(entry for entry in log if "route" in entry).items()
            process.send_signal(signal.SIGTERM)
            assert [entry for entry in log if entry["level"] != "info"] == []
            assert process.wait(PATIENCE) == 0
        finally:
            process.kill()


def test_a_last_error_is_json_too_and_the_level_hides_the_rest():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        options = "--port", str(taken.getsockname()[1]), "--log-format", "json", "--log-level", "ERROR"
        environment = os.environ | {"NEMO_INFERENCE_TYPO": "1"}  # which draws a warning
        ended = subprocess.run([*SERVE, *options], capture_output=True, env=environment, timeout=PATIENCE)
    entry = json.loads(ended.stderr)
    assert (ended.returncode, entry["level"], entry["message"][:13]) == (1, "error", "cannot listen")


def test_a_json_log_has_no_progress_bar_of_a_download():
    program = """
import nemo_inference.cli.main
from nemo_inference.frontend.logs import LogFormat, set_up_log
set_up_log(LogFormat.JSON)
from huggingface_hub.utils import tqdm
list(tqdm(range(2)))
"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, check=True).stderr == b""
