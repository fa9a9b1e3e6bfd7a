import json
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch
from xml.etree import ElementTree

import pytest
from typer.testing import CliRunner

from nemo_inference.bench import chart, results
from nemo_inference.bench.prompts import CHAT_PROMPTS
from nemo_inference.bench.workloads import arrivals
from nemo_inference.cli.main import app
from nemo_inference.errors import FatalError, StartupError
from nemo_inference.server.policy import Policy
from tests.support.runners import Faulty, Gate
from tests.support.servers import in_process, until
from tests.support.stand_ins import stand_in

QUICK = "--workload", "long", "--prompt-tokens", 40, "--no-limit"


def invoke(*arguments):
    return CliRunner().invoke(app, ["bench", *map(str, arguments)], env={"COLUMNS": "200"})


def bench(*arguments):
    result = invoke(*arguments)
    assert result.exit_code == 0, (result.output, result.exception)
    return result.stdout


def measure(*arguments):
    return json.loads(bench(*arguments, "--json"))["runs"]


def failure(*arguments):
    error = invoke(*arguments).exception
    assert isinstance(error, StartupError | FatalError), error
    return str(error)


@pytest.fixture(scope="module")
def saved(tiny, tmp_path_factory):
    path = tmp_path_factory.mktemp("bench") / "ours.json"
    for _ in range(2):
        bench(f"ours={tiny.url}", *QUICK, "--callers", 4, "--callers", 1, "--rate", 200, "--save", path)
    return path


def test_the_figures_agree_with_the_servers_own_counts(tiny):
    before = tiny.stats()["generation_tokens_total"]
    [run] = measure(tiny.url + "/v1/", "--workload", "prefix", "--requests", 5, "--no-limit")
    assert (run["prompt_tokens"], run["output_tokens"]) == (5 * 528, 5 * 32)
    assert tiny.stats()["generation_tokens_total"] - before == 5 * 32 + 4  # with the warm-up
    assert run["output_tokens_per_second"] == 160 / run["seconds"]
    assert (
        0
        < run["first_token_seconds"]["p50"]
        < run["latency_seconds"]["p50"]
        <= run["latency_seconds"]["max"]
        <= run["seconds"]
    )
    assert run["engine"] == tiny.stats()["engine"]


def test_our_share_of_the_limit_follows_from_what_the_machine_was_measured_to_do(tiny):
    [run] = measure(tiny.url, "--workload", "single", "--requests", 1)
    limit, engine = run["limit"], run["engine"]
    assert limit["matrix_multiply_adds"] == (32 + 127) * engine["layer_weights"] + 128 * engine["output_weights"]
    costs = (
        128 * engine["weight_bytes"] / limit["bytes_per_second"],
        limit["matrix_multiply_adds"] / limit["multiply_adds_per_second"],
    )
    assert 0.999 * max(costs) <= 128 / limit["output_tokens_per_second"] <= sum(costs)
    assert limit["share"] == pytest.approx(run["output_tokens_per_second"] / limit["output_tokens_per_second"])


@pytest.mark.parametrize(("pace", "at_once"), [(("--callers", 3), 3), (("--rate", 500), 7)])
def test_callers_wait_for_their_answers_and_arrivals_do_not(tiny_model, pace, at_once):
    with in_process(tiny_model, Gate) as server, ThreadPoolExecutor() as pool:
        for _ in range(4):  # the warm-up's steps
            server.runner.release()
        running = pool.submit(measure, server.url, *QUICK, *pace, "--requests", 7)
        until(lambda: server.stats()["generation_tokens_total"] == 4 and len(server.engine.buffer) == at_once)
        server.runner.open()
        assert running.result()[0]["output_tokens"] == 7 * 16
        assert max(size for size in iter(lambda: _next_size(server.runner), None)) == at_once


def _next_size(gate):
    return None if gate._held.empty() else len(gate.held())


def test_a_run_at_a_rate_lasts_until_its_last_arrival(tiny):
    [run] = measure(tiny.url, *QUICK, "--rate", 10, "--requests", 6)
    assert run["seconds"] > arrivals(6, 10, 0)[-1]


def test_the_default_model_really_repeats_its_prompt(smol):
    [run] = measure(smol.url, "--workload", "repeat", "--requests", 1, "--no-limit", "--reuse-prompts")
    assert run["repeated_share"] > 0.95


def test_chat_sends_messages_at_each_temperature(tiny):
    with patch.object(tiny.engine.buffer, "put", wraps=tiny.engine.buffer.put) as put:
        shown = bench(tiny.url, "--workload", "chat", "--half", "--temperature", 0, "--temperature", 0.8, "--no-limit")
    assert [line.split()[1:5] for line in shown.splitlines()[2:]] == [["chat", f"T={it}", "1", "4"] for it in (0, 0.8)]
    queries = [call.args[0][0] for call in put.call_args_list[1:]]
    assert [(it.sampling.temperature, it.sampling.top_p) for it in queries] == [(0, 1)] * 4 + [(0.8, 0.95)] * 4
    assert tiny.frontend.tokenizer.decode(queries[1].prompt) == f"user\n{CHAT_PROMPTS[1]}assistant\n"


def test_results_without_the_newer_fields_still_open(saved, tmp_path):
    stored = json.loads(saved.read_text())
    for run in stored["runs"]:
        del run["load"]["temperature"]
        del run["engine"]["expert_bytes"], run["engine"]["expert_share"], run["engine"]["draft_model"]
    (path := tmp_path / "old.json").write_text(json.dumps(stored))
    assert results.read(path) == results.read(saved)


def test_servers_take_turns_and_saved_runs_become_medians(tiny, saved):
    runs = measure(f"a={tiny.url}", f"b={tiny.url}", *QUICK, "--rounds", 2)
    assert [run["server"] for run in runs] == ["a", "b", "a", "b"]
    low, high = sorted(run.output_tokens_per_second for run in results.read(saved) if run.load.callers == 4)
    rows = [line.split() for line in bench(saved).splitlines()[2:]]
    assert [row[3] for row in rows] == ["4", "1", "200/s"]
    assert rows[0][:7] == ["ours", "long", "40", "4", "12", f"{(low + high) / 2:.1f}", f"({low:.1f}-{high:.1f})"]


def test_namesakes_with_other_settings_are_not_taken_for_rounds(saved, tmp_path):
    (other := tmp_path / "a=b.json").write_text(saved.read_text().replace('"none"', '"int8"'))
    assert [line[:8].strip() for line in bench(saved, other).splitlines()[2:]] == ["ours", "ours (2)"] * 3


def test_the_chart_has_a_line_for_each_server_and_a_point_for_each_load(saved, tmp_path):
    name = "_$x$ <b>&"
    bench(saved, f"{name}={saved}", "--chart", tmp_path / "chart.svg")
    texts = [text.text for text in ElementTree.parse(tmp_path / "chart.svg").iterfind(".//{*}text")]
    assert [texts.count(text) for text in ("ours", name, "200/s", "long 40, by number of callers")] == [1, 1, 2, 1]
    four, one = results.read(saved)[:2]
    [line] = chart.draw([four, one]).axes[0].lines
    assert line.get_xydata().tolist() == [
        [run.latency_seconds.p50, run.output_tokens_per_second] for run in (one, four)
    ]
    bench(saved, "--chart", tmp_path / "chart.PNG")
    assert (tmp_path / "chart.PNG").read_bytes().startswith(b"\x89PNG")


def test_the_command_needs_no_torch_and_says_how_to_get_matplotlib(saved, tmp_path):
    program = "import sys; sys.modules.update(torch=None, matplotlib=None); import nemo_inference.__main__"
    command = [sys.executable, "-c", program, "bench", saved, "--chart", tmp_path / "chart.svg"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stderr == "error: --chart needs matplotlib: pip install 'nemo-inference[chart]'\n"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_results_are_read_as_windows_saves_them(saved, tmp_path, encoding):
    (tmp_path / "copy.json").write_text(saved.read_text(), encoding=encoding, newline="\r\n")
    assert bench(tmp_path / "copy.json") == bench(saved)


@pytest.mark.parametrize("text", ["notes", "[]", '{"version": 2, "runs": []}', "[" * 100_000], ids=len)
def test_a_file_that_holds_something_else_is_neither_shown_nor_overwritten(tiny, tmp_path, text):
    (path := tmp_path / "other.json").write_text(text)
    assert "does not hold results" in failure(path)
    assert "does not hold results" in failure(tiny.url, "--save", path)
    assert path.read_text() == text


@pytest.mark.parametrize(
    "options",
    [
        "--rate 0",
        "--rate nan",
        "--prompt-tokens 9",
        "--requests 2 --callers 3",
        "--temperature nan",
        "--half --requests 2 --callers 2",
        "--seed 0",
        "--save x.json",
    ],
)
def test_an_option_that_cannot_have_its_effect_is_refused(tiny, saved, options):
    result = invoke(saved if options.startswith("--s") else tiny.url, *options.split())
    assert result.exit_code == 2
    assert f"Invalid value for {options.split()[0]}" in result.output


def test_a_failure_names_its_cause_and_keeps_the_runs_before_it(tiny, tmp_path):
    result = invoke(tiny.url, *QUICK, "--prompt-tokens", 5000, "--save", tmp_path / "kept.json")
    assert "status 400" in str(result.exception)
    assert "holds 700 tokens" in str(result.exception)
    assert result.stdout == bench(tmp_path / "kept.json")
    assert "have a context of 711" in failure(tiny.url, "--workload", "long", "--prompt-tokens", 695, "--no-limit")
    assert "a URL begins with" in failure(tiny.url.removeprefix("http://"))
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        assert "refused" in failure(f"http://127.0.0.1:{unheard.getsockname()[1]}")


def test_a_key_is_sent_and_an_error_inside_a_stream_is_no_answer(tiny_model):
    def faulty(runner):
        return Faulty(runner, lambda step: RuntimeError() if any(row.stop == 45 for row in step) else None)

    with in_process(tiny_model, faulty, Policy(api_key=("secret",)), speculation=False) as server:
        assert "status 401" in failure(server.url)
        assert "step_failed" in failure(server.url, *QUICK, "--api-key", "secret")


def test_another_server_needs_only_openais_two_routes_and_is_reported_if_it_does_not_repeat(caplog):
    def answer(path, body):
        if path == "/under/v1/models":
            return 200, {}, {"data": [{"id": "theirs"}]}
        usage = {"prompt_tokens": 40, "completion_tokens": body["max_tokens"], "prompt_tokens_details": None}
        last = json.dumps({"choices": [{"text": "no such words were there"}], "usage": usage, "model": body["model"]})
        return 200, {}, f': ping\r\n\r\ndata:{{"choices": []}}\r\n\r\ndata:{last}\r\n\r\n'

    with stand_in(answer) as url:
        [run] = measure(url + "/under", "--workload", "repeat")
    assert [run[key] for key in ("model", "output_tokens", "cached_tokens", "limit")] == ["theirs", 384, None, None]
    assert "repeats its prompt in only 0% of its words" in caplog.text
