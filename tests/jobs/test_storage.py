import io
import random
import tracemalloc
from contextlib import closing

import pytest

from nemo_inference.errors import StartupError, StorageError
from nemo_inference.jobs.disk import Database, Format
from nemo_inference.jobs.fingerprint import Fingerprint
from nemo_inference.jobs.ledger import Result, Totals
from nemo_inference.jobs.lines import read_lines
from nemo_inference.offline.output import OutputFile
from nemo_inference.offline.source import Source
from nemo_inference.offline.task import InputFormat
from tests.support.batches import batch_file

MODEL = Fingerprint({"weights": "a"}, {"dtype": "float32"})


def test_migrations_run_once_each_and_one_that_fails_changes_nothing(tmp_path):
    first, second = ["CREATE TABLE t (a)", "INSERT INTO t VALUES (1)"], ["UPDATE t SET a = a + 1"]
    Database(tmp_path / "db", Format(5, [first])).close()
    with pytest.raises(StorageError):
        Database(tmp_path / "db", Format(5, [first, [*second, "NONSENSE"]]))
    for _ in range(2):
        with closing(Database(tmp_path / "db", Format(5, [first, second]))) as database:
            assert database.query("SELECT a FROM t") == [(2,)]


@pytest.mark.parametrize("seed", range(10))
def test_an_output_cut_at_any_byte_ends_whole_and_in_order(tmp_path, seed):
    rng, path = random.Random(seed), tmp_path / "out"
    results = [Result(n, b"%d%s\n" % (n, b"x" * rng.randrange(5)), Totals(1)) for n in range(12)]
    while True:
        with closing(OutputFile(path, {})) as output:
            output.begin(MODEL, "name", 1)
            if not (missing := [result for result in results if result.position not in output.ledger]):
                output.finish()
                break
            output.add(rng.sample(missing, min(len(missing), 4)))
        path.write_bytes(path.read_bytes()[: rng.randint(0, path.stat().st_size)])
    assert path.read_bytes() == b"".join(result.line for result in results)


def test_a_run_keeps_its_date_until_it_is_begun_afresh(tmp_path):
    def date(results):
        with closing(OutputFile(tmp_path / "out", {})) as output:
            output.begin(MODEL, "name", 1)
            output.add(results)
            return output.date()

    abandoned, first, resumed = date([]), date([Result(0, b"a\n", Totals(1))]), date([])
    assert abandoned < first == resumed


@pytest.mark.parametrize("count", [1, 2])
def test_an_output_that_was_changed_or_has_another_model_is_left_alone(tmp_path, count):
    with closing(OutputFile(path := tmp_path / "out", {"top_p": 1})) as output:
        output.begin(MODEL, "name", 1)
        output.add([Result(n, b"ours\n", Totals(1)) for n in range(count)])
        with pytest.raises(StorageError, match="another process is using it"):
            OutputFile(path, {"top_p": 1})
        if count == 2:
            output.finish()
    with pytest.raises(StartupError, match="top_p has changed"):
        OutputFile(path, {})
    with closing(OutputFile(path, {"top_p": 1})) as output, pytest.raises(StartupError, match="differs in its weights"):
        output.begin(MODEL._replace(model={"weights": "b", "a later release's": 1}), "name", 1)
    for content in b"theirs\n", b"ours\n" * 3:
        path.write_bytes(content)
        with pytest.raises(StartupError, match="is not as this command left it"):
            OutputFile(path, {"top_p": 1})
        assert path.read_bytes() == content


@pytest.mark.parametrize("seed", range(20))
def test_lines_are_the_same_however_they_are_saved(seed):
    rng = random.Random(seed)
    texts = [rng.choice(["", " ", "é東 ", " a\u2028b\x0c"]) for _ in range(6)]
    data = rng.choice(["\n", "\r\n", "\r"]).join(texts).encode(rng.choice(["utf-8", "utf-8-sig", "utf-16"]))
    expected = [(n, text) for n, text in enumerate(texts, 1) if text.strip()]
    assert list(read_lines(io.BufferedReader(io.BytesIO(data)))) == expected


@pytest.mark.parametrize(
    ("name", "data", "bodies"),
    [
        ("a.TXT", b'{a}\n"b"', [{"prompt": "{a}"}, {"prompt": '"b"'}]),
        ("a", b"[INST] a\n12", [{"prompt": "[INST] a"}, {"prompt": "12"}]),
        ("a", b'"a"\n[1]\n[{"role": "user"}]', [{"prompt": "a"}, {"prompt": [1]}, {"messages": [{"role": "user"}]}]),
        ("a", b'{"prompt": "a", "custom_id": "x", "n": 2}', [{"prompt": "a", "n": 2}]),
    ],
)
def test_a_file_s_format_goes_by_its_name_and_else_by_its_first_line(tmp_path, name, data, bodies):
    (tmp_path / name).write_bytes(data)
    assert [request.body for request in Source.of_file(tmp_path / name, InputFormat.AUTO, False)] == bodies


def test_an_input_s_problems_have_their_lines(tmp_path):
    (path := tmp_path / "a").write_bytes(batch_file([{}]) * 2 + b'\nplain\n{"text": "a"}\n"\xe9"')
    with pytest.raises(StartupError) as refusal:
        Source.of_file(path, InputFormat.AUTO, False)
    starts = "2: custom_id: line 1 has", "4: it is not one JSON", "5: it must be a string", "6: it is not UTF-8"
    *said, hint = str(refusal.value).splitlines()
    assert all(line.startswith(f"{path}, line {start}") for line, start in zip(said, starts, strict=True))
    assert hint.endswith("--format text")


@pytest.mark.parametrize(
    ("name", "data", "words"),
    [
        ("a.json", b'["a", "b"]', "a list is one"),
        ("a.json", b'[{"prompt": "a"}]', "a list is one"),
        ("a.csv", b"a", "columns"),
    ],
)
def test_an_array_or_a_table_of_prompts_is_not_taken_for_something_else(tmp_path, name, data, words):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(StartupError, match=words):
        Source.of_file(tmp_path / name, InputFormat.AUTO, False)


def test_an_input_is_not_held_in_memory(tmp_path):
    (path := tmp_path / "a.jsonl").write_bytes(batch_file([{"prompt": "a" * 4000}] * 2000))
    tracemalloc.start()
    try:
        assert sum(1 for _ in Source.of_file(path, InputFormat.AUTO, False)) == 2000
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 10
    finally:
        tracemalloc.stop()
