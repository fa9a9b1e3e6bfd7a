import csv
import hashlib
import io
import json
import re
import signal
import tracemalloc
from unittest.mock import patch

import pyarrow
import pytest
from pyarrow import parquet
from typer.main import get_command

from nemo_inference.cli.main import app
from nemo_inference.errors import StartupError
from nemo_inference.offline.output import OutputFile
from nemo_inference.offline.results import CsvWriter, JsonWriter
from nemo_inference.offline.source import Source
from nemo_inference.offline.task import InputFormat, Task
from tests.support.batches import batch_file

ROWS = [
    {"id": "007", "prompt": 'Say "é", twice;\n\nplease', "max_tokens": 8, "temperature": 0.5},
    {"id": "x", "prompt": "12", "max_tokens": None, "temperature": 1.0},
]
READ = [
    ({"prompt": ROWS[0]["prompt"], "max_tokens": 8, "temperature": 0.5}, {"id": "007"}),
    ({"prompt": "12", "temperature": 1}, {"id": "x"}),
]


@pytest.fixture
def source(tmp_path):
    def source(name, data, **options):
        (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
        return Source(Task(input=tmp_path / name, **options))

    return source


def read(source):
    return [(request.body, passed) for request, passed in source]


def as_csv(rows, **dialect):
    writer = csv.DictWriter(text := io.StringIO(), rows[0], **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def as_parquet(rows):
    parquet.write_table(pyarrow.Table.from_pylist(rows), data := io.BytesIO())
    return data.getvalue()


SAVED = {
    "a.csv": as_csv(ROWS),
    "german.CSV": "\ufeffsep=;\r\n" + as_csv(ROWS, delimiter=";").replace("0.5", "0,5") + ";;;\r\n\r\n",
    "titled.csv": "Survey,,,\n\n" + as_csv(ROWS).replace("prompt,max_tokens", "Prompt ,Max Tokens"),
    "a.tsv": as_csv(ROWS, delimiter="\t").encode("utf-16"),
    "a.json": json.dumps(ROWS, indent=2).encode("utf-16"),
    "array": "\ufeff" + json.dumps(ROWS),
    "pandas.jsonl": "\n".join(map(json.dumps, ROWS)).replace(": 8", ": 8.0").replace("null", "NaN"),
    "a.parquet": as_parquet(ROWS),
    "parquet": as_parquet(ROWS),
}


@pytest.mark.parametrize("name", SAVED)
def test_every_format_gives_the_same_requests(source, name):
    found = read(source(name, SAVED[name]))
    assert (found, type(found[0][0]["max_tokens"])) == (READ, int)


@pytest.mark.parametrize(
    ("name", "data", "bodies"),
    [
        ("a.TXT", '{a}\n"b"', [{"prompt": "{a}"}, {"prompt": '"b"'}]),
        ("a", "[INST] a\n12", [{"prompt": "[INST] a"}, {"prompt": "12"}]),
        ("a", '"a"\n[1]\n[{"role": "user"}]', [{"prompt": "a"}, {"prompt": [1]}, {"messages": [{"role": "user"}]}]),
        ("a", '{"prompt": "a", "custom_id": "x", "n": 2}', [{"prompt": "a", "n": 2}]),
        ("a.json", "[1, 2]\n[3]", [{"prompt": [1, 2]}, {"prompt": [3]}]),
        ("a.json", '[{"role": "user", "content": "a"}]', [{"messages": [{"role": "user", "content": "a"}]}]),
        ("a.json", '["a", [1]]', [{"prompt": "a"}, {"prompt": [1]}]),
        ("a.csv", 'prompt\na, b; c\n"d, e"', [{"prompt": "a, b; c"}, {"prompt": "d, e"}]),
        ("a.csv", "prompt,stop,echo\na,1,TRUE", [{"prompt": "a", "stop": "1", "echo": True}]),
    ],
)
def test_a_file_s_format_goes_by_its_name_and_else_by_its_start(source, name, data, bodies):
    assert [body for body, _ in read(source(name, data))] == bodies


def test_a_named_column_is_the_prompt_and_columns_with_a_field_s_name_can_pass_through(source):
    data, options = "Question,prompt,Model,body\na,b,T,c", {"prompt_column": "question", "pass_through": ["Model"]}
    passed = {"input_prompt": "b", "Model": "T", "input_body": "c"}
    assert read(source("a", data, **options)) == [({"prompt": "a"}, passed)]


def test_a_numeric_custom_id_is_its_text(source):
    lines = '{"custom_id": 7.0, "prompt": "a"}\n{"custom_id": 8, "url": "/v1/completions", "body": {"prompt": "a"}}'
    assert [request.custom_id for request, _ in source("a", lines)] == ["7", "8"]


def test_the_digest_is_the_one_that_earlier_releases_stored(source):
    stored = b'[0,"x","/v1/completions",{"team":1,"prompt":"a","n":2.0},true]\n'
    line = '{"team": 1, "custom_id": "x", "prompt": "a", "n": 2.0}'
    assert source("a", line).digest == hashlib.sha256(stored).hexdigest()


@pytest.mark.parametrize(
    ("name", "data", "words"),
    [
        ("a.csv", "id;question\n1;a", "--prompt-column. The columns are 'id', 'question'"),
        ("a.csv", "prompt,Prompt\na,b", "more than one column could be 'prompt'"),
        ("a.jsonl", '{"text": "a"}', "The columns are 'text'"),
        ("a.csv", 'id,prompt\n1,"a\nb"\n2,c,d', "line 4: it has 3 cells"),
        ("a.csv", 'id,prompt\n1,"a\n2,b', "line 2: a quote"),
        ("a.csv", "id,prompt\n1,", "line 2: its prompt is empty"),
        ("a.csv", "id,id,prompt\n1,2,a", "two columns have the name 'id'"),
        ("a.csv", "prompt,max_tokens\na,1.000\nb,2", "line 2: max_tokens: Input should be a valid integer"),
        ("a.csv", "prompt\né".encode("cp1252"), "line 2: it is not UTF-8"),
        ("a.csv", "prompt", "it holds no request"),
        ("a.xlsx", b"PK\x03\x04", "save the sheet as CSV"),
        ("a.json", '["a", "b" "c"]', "item 3: it is not valid JSON"),
        ("a.json", '[\n{"prompt": a}\n]', "item 1: it is not valid JSON"),
        ("a.json", '{\n"prompts": ["a"]\n}', "JSON must be one array of prompts"),
        ("a.jsonl", '{"prompt": "a", "top_p": 2}', "line 1: top_p: "),
        ("a.parquet", "PAR1", "cannot be read as Parquet"),
        ("a.parquet", as_parquet([{"prompt": "a", "image": b"\xff"}]), "row 1: a column holds binary data"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_file_that_cannot_be_run_is_refused_with_the_place_and_the_cause(source, name, data, words):
    with pytest.raises(StartupError, match=re.escape(words)):
        source(name, data)


def test_an_input_s_problems_have_their_lines(source, tmp_path):
    with pytest.raises(StartupError) as refusal:
        source("a", batch_file([{}]) * 2 + b'\nplain\n5\n"\xe9"')
    starts = "2: custom_id: line 1 has", "4: it is not one JSON", "5: it must be a string", "6: it is not UTF-8"
    *said, _, hint = str(refusal.value).splitlines()
    assert all(line.startswith(f"{tmp_path}/a, line {start}") for line, start in zip(said, starts, strict=True))
    assert hint.endswith("--format text")


@pytest.mark.parametrize(
    ("data", "format", "warning"),
    [
        ('{"prompt": "a", "max_token": 1}', "auto", "is max_tokens meant?"),
        ('{"prompt": "a"}\n{"prompt": "a", "n": 0}', "auto", "1 of the requests will fail"),
        ("id,question\n1,a\n2,b", "auto", "looks like a table"),
        ("id,question\n1,a\n2,b", "text", None),
        ("question,delivery\na,prompt\nb,late", "csv", "line 2 is taken for the header"),
        ("sep=;\n\nid;prompt\n1;a", "csv", None),
        ("One, two\nRed, green", "auto", None),
        ('{"prompt": "a", "team": 1, "id": 2, "metadata": {}}', "auto", None),
    ],
)
def test_what_is_probably_a_slip_draws_a_warning(source, caplog, data, format, warning):
    source("a", data, format=InputFormat(format))
    warnings = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert [warning in it for it in warnings] == [True] * bool(warning)


@pytest.mark.parametrize(
    ("name", "save"), {"a.csv": as_csv, "a.json": json.dumps, "a.parquet": as_parquet, "a.jsonl": batch_file}.items()
)
def test_an_input_is_not_held_in_memory(tmp_path, name, save):
    data = save([{"prompt": f"{n}" + "a" * 8000} for n in range(3000)])
    (path := tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
    tracemalloc.start()
    try:
        assert sum(1 for _ in Source(Task(input=path))) == 3000
        assert tracemalloc.get_traced_memory()[1] < 3000 * 8000 / 4
    finally:
        tracemalloc.stop()


def test_results_keep_the_input_s_columns_and_csv_holds_no_formula(source):
    [(request, passed)] = source("a", '{"prompt": "=a", "text": "-5", "big": 99999999999999999999}')
    texts = "=1+1", " @a", "-5", 'a,"b"\r\n'
    response = {"body": {"choices": [{"text": text, "logprobs": [0]} for text in texts]}}
    line = json.loads(JsonWriter([*passed]).line(request, response, passed))
    assert (line["text"], line["input_text"], line["big"]) == ("=1+1", "-5", 10**20 - 1)
    data = CsvWriter([*passed], False, False).line(request, response, passed)
    rows = list(csv.DictReader(io.StringIO(data.decode(), newline="")))
    assert [row["text"] for row in rows] == ["'=1+1", "' @a", "'-5", texts[3]]
    assert (rows[0]["prompt"], rows[0]["input_text"], rows[0]["details"]) == ("'=a", "-5", '{"logprobs":[0]}')


@pytest.fixture
def generate(tiny_model, monkeypatch):
    """The command, in this process."""
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr("nemo_inference.cli.command.set_up_log", lambda *_: None)

    def generate(input, output, *options):
        line = [tiny_model, "-i", input, "-o", output, "--seed", 5, "--kernels", "cpu", "--threads", 1]
        command = get_command(app).commands["generate"]
        command.invoke(command.make_context("generate", [*map(str, line), *options]))

    return generate


def test_a_table_is_answered_as_a_table_and_is_recognised_in_another_format(generate, tiny, tmp_path, caplog):
    (input := tmp_path / "in.csv").write_text(SAVED["a.csv"])
    generate(input, output := tmp_path / "out.tsv", "--output-format", "csv")
    assert "out.tsv will hold CSV" in caplog.text
    with output.open(encoding="utf-8-sig", newline="") as file:
        found = [(row["id"], row["prompt"], row["text"]) for row in csv.DictReader(file)]
    replies = [tiny.complete(**body, seed=5 + n * 2**32) for n, (body, _) in enumerate(READ)]
    assert found == [
        (row["id"], row["prompt"], it["choices"][0]["text"]) for row, it in zip(ROWS, replies, strict=True)
    ]
    (input := tmp_path / "in.parquet").write_bytes(SAVED["a.parquet"])
    with pytest.raises(StartupError, match="--output-format has changed"):
        generate(input, output)
    assert "out.tsv will hold JSON Lines" in caplog.text
    assert Source(Task(input=input)).digest == Source(Task(input=tmp_path / "in.csv")).digest


@pytest.mark.slow
@pytest.mark.parametrize("format", ["csv", "jsonl"])
def test_a_run_resumes_from_every_format_with_the_bytes_of_an_uninterrupted_one(generate, tmp_path, format):
    def add_one_and_stop(output, results, add=OutputFile.add):
        add(output, results[:1])
        if results:
            raise KeyboardInterrupt

    (input := tmp_path / "whole.csv").write_text(SAVED["a.csv"])
    generate(input, whole := tmp_path / "whole", "--output-format", format)
    for name in "german.CSV", "a.tsv", "a.json", "pandas.jsonl", "a.parquet":
        (input := tmp_path / name).write_bytes(SAVED[name].encode() if isinstance(SAVED[name], str) else SAVED[name])
        with patch.object(OutputFile, "add", add_one_and_stop), pytest.raises(KeyboardInterrupt):
            generate(input, output := tmp_path / f"{name}.out", "--output-format", format)
        output.write_bytes(output.read_bytes()[:-3])
        generate(input, output, "--output-format", format)
        assert output.read_bytes() == whole.read_bytes(), name
