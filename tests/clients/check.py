"""Run by scripts/check_clients, which installs the clients.

Each is told only the server's address and the model's name. The agent loops also set temperature 0, so that a small
model calls its tool in every run, and a short context ends a reply that rambles.
"""

import asyncio
import json
import os
import subprocess
import sys
from pathlib import Path

import agents
import anthropic
import pydantic_ai
import pytest
from pydantic import BaseModel

from tests.support.servers import command

MODEL = os.environ.get("MODEL", "HuggingFaceTB/SmolLM2-1.7B-Instruct")
HELLO = "Say hello in one word."
QUESTION = "What is the weather in Oslo? Use the get_weather tool, then tell me the temperature."
WEATHER = "It is 17 degrees Celsius and sunny in Oslo."


class Capital(BaseModel):
    city: str


@pytest.fixture(scope="module", autouse=True)
def server():
    with (
        command(MODEL, "--quantize", "int8", "--max-model-len", "768") as server,
        pytest.MonkeyPatch.context() as patch,
    ):
        for name, value in {"OPENAI": f"{server.url}/v1", "ANTHROPIC": server.url}.items():
            patch.setenv(f"{name}_BASE_URL", value)
            patch.setenv(f"{name}_API_KEY", "unused")
        yield server


@pytest.fixture
def get_weather():
    def get_weather(city: str) -> str:
        """Get the current weather in a city."""
        get_weather.cities.append(city)
        return WEATHER

    get_weather.cities = []
    return get_weather


def assert_loop(cities, answer):
    """The model can know the temperature only from the tool's result."""
    print(f"\nget_weather was called with {cities}, and the answer is {answer!r}")
    assert (set(cities), "17" in answer) == ({"Oslo"}, True)


def test_the_agents_sdk(get_weather):
    async def run():
        agent = agents.Agent("Assistant", model=f"openai/{MODEL}")  # what precedes a slash names a provider
        assert (await agents.Runner.run(agent, HELLO)).final_output
        typed = await agents.Runner.run(agent.clone(output_type=Capital), "What is the capital of France?")
        assert isinstance(typed.final_output, Capital)
        settings = agents.ModelSettings(temperature=0)
        agent = agent.clone(tools=[agents.function_tool(get_weather)], model_settings=settings)
        result = agents.Runner.run_streamed(agent, QUESTION)
        assert [event async for event in result.stream_events()]
        return result.final_output

    assert_loop(get_weather.cities, asyncio.run(run()))


@pytest.mark.parametrize("provider", ["openai", "anthropic"])
def test_pydantic_ai(provider, get_weather):
    async def run():
        agent = pydantic_ai.Agent(f"{provider}:{MODEL}")
        async with agent.run_stream(HELLO) as streamed:
            assert await streamed.get_output()
        typed = await agent.run("What is the capital of France?", output_type=Capital)
        assert isinstance(typed.output, Capital)
        agent.tool_plain(get_weather)
        return (await agent.run(QUESTION, model_settings={"extra_body": {"temperature": 0}})).output

    assert_loop(get_weather.cities, asyncio.run(run()))


def test_anthropic(get_weather):
    client, asked = anthropic.Anthropic(), {"model": MODEL, "max_tokens": 200}
    with client.messages.stream(messages=[{"role": "user", "content": HELLO}], **asked) as stream:
        assert stream.get_final_text()
    runner = client.beta.messages.tool_runner(
        messages=[{"role": "user", "content": QUESTION}],
        tools=[anthropic.beta_tool(get_weather)],
        max_iterations=4,
        extra_body={"temperature": 0},
        **asked,
    )
    answer = runner.until_done().content[0].text
    assert_loop(get_weather.cities, answer)


@pytest.mark.parametrize("provider", ["openai", "anthropic"])
def test_vercel_s_ai_sdk(server, provider):
    line = ["node", Path(os.environ["CLIENTS_DIR"], "vercel.mjs"), provider, MODEL, QUESTION, WEATHER]
    done = subprocess.run(
        line, stdout=subprocess.PIPE, check=True, env=os.environ | {"ANTHROPIC_BASE_URL": f"{server.url}/v1"}
    )
    got = json.loads(done.stdout.splitlines()[-1])
    assert (bool(got["plain"]), got["output"].keys()) == (True, {"greeted"})
    assert_loop(got["cities"], got["answer"])


@pytest.mark.parametrize("route", ["", ",request_format=/v1/completions", ",request_format=/v1/responses"])
def test_guidellm(server, route, tmp_path):
    options = f"--backend kind=openai_http,target={server.url}{route} --profile kind=concurrent,streams=4"
    options += " --data kind=synthetic_text,prompt_tokens=32,output_tokens=16 --constraint kind=max_requests,count=8"
    options += " --output kind=json,path=report.json --disable-console"
    line = [sys.executable, "-m", "guidellm", "run", *options.split()]
    variables = {"HF_HUB_OFFLINE": "1", "GUIDELLM__MAX_WORKER_PROCESSES": "1"}  # each worker takes long to start
    subprocess.run(line, check=True, cwd=tmp_path, env=os.environ | variables)
    requests = json.loads((tmp_path / "report.json").read_text())["benchmarks"][0]["requests"]
    assert requests["errored"] == []
    assert [request["output_tokens"] for request in requests["successful"]] == [16] * 8
