import io
import random
from contextlib import closing

import pytest

from nemo_inference.errors import StartupError, StorageError
from nemo_inference.jobs.disk import Database, Format
from nemo_inference.jobs.fingerprint import Fingerprint
from nemo_inference.jobs.ledger import Result, Totals
from nemo_inference.jobs.lines import read_lines
from nemo_inference.offline.output import OutputFile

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


@pytest.mark.parametrize("finished", [False, True])
def test_a_run_in_which_nothing_succeeded_begins_afresh_unless_its_output_was_changed(tmp_path, finished):
    with closing(OutputFile(path := tmp_path / "out", {"top_p": 1})) as output:
        output.begin(MODEL, "name", 1)
        output.add([Result(0, b"error\n", Totals(failed=1))])
        if finished:
            output.finish()
    path.write_bytes(b"theirs\n")
    with pytest.raises(StartupError, match="is not as this command left it"):
        OutputFile(path, {"top_p": 1})
    path.write_bytes(b"error\n")
    with closing(OutputFile(path, {})) as output:
        assert output.begin(MODEL._replace(model={"weights": "b"}), "name", 2).seed == 2
        output.add([Result(0, b"good\n", Totals(1))])
    assert path.read_bytes() == b"good\n"
