import re
import resource
import shutil
import sqlite3
from contextlib import closing, contextmanager

import openai
import pytest
import torch

from nemo_inference.errors import StartupError
from nemo_inference.jobs.folder import StateFolder
from nemo_inference.server.policy import Policy
from nemo_inference.settings import DType, KernelChoice
from tests.support.batches import CHAT, batch_file, bodies, choices, ended, live_choices, once, seeded, submit
from tests.support.jobs import SMALL, job
from tests.support.models import load_reference
from tests.support.runners import Gate
from tests.support.servers import in_process, until


@contextmanager
def interrupted(model, folder, asked, key="unused", **options):
    """Gives a batch whose server stops, after the block, with its first lines answered."""
    with in_process(model, Gate, state_dir=folder, max_batch_size=2, **options) as server:
        batch = submit(api := server.openai().with_options(api_key=key), batch_file(asked))
        server.runner.held()
        server.runner.release()
        yield server, once(api, batch, lambda it: it.request_counts.completed)
    server.runner.open()


def test_a_server_killed_again_and_again_ends_with_an_uninterrupted_run_s_choices(tiny_model, tmp_path):
    asked, counts = bodies(200, max_tokens=30, ignore_eos=True), []

    @contextmanager
    def life(batch_size):
        with job([{}], "serve", tiny_model, *SMALL, "--state-dir", tmp_path, "--max-batch-size", batch_size) as ranks:
            yield ranks.client().openai()  # and then it gets SIGKILL

    with life(1) as api:
        batch = submit(api, batch_file(asked))
    for _ in range(2):
        with life(1) as api:
            counts.append(done := api.batches.retrieve(batch.id).request_counts.completed)
            counts.append(once(api, batch, lambda it: it.request_counts.completed > done).request_counts.completed)
    with life(64) as api:
        once(api, batch, lambda it: it.request_counts.completed == 200)
    assert counts == sorted(counts)
    assert 0 < counts[1] < counts[3] < 200
    with in_process(tiny_model, state_dir=tmp_path, threads=1) as server:
        batch = ended(api := server.openai(), batch)
        assert (batch.request_counts.completed, batch.request_counts.failed, batch.warnings) == (200, 0, [])
        assert choices(api, batch) == choices(api, ended(api, submit(api, batch_file(seeded(asked, batch.seed)))))


def test_a_batch_keeps_its_date_when_it_resumes(tiny_model, tmp_path):
    asked, clock = [{"messages": [{"role": "user", "content": "a"}], "max_tokens": 1}] * 9, "{{ strftime_now('%f') }}"
    with in_process(tiny_model, Gate, state_dir=tmp_path, max_batch_size=2, chat_template=clock) as server:
        submit(server.openai(), batch_file(asked, CHAT), CHAT)
        before = server.runner.held()[0].query.prompt
    server.runner.open()
    with in_process(tiny_model, Gate, state_dir=tmp_path, chat_template=clock) as server:
        assert server.runner.held()[0].query.prompt == before
        server.runner.open()


def test_what_a_key_made_stays_its_own_when_the_keys_change_places(tiny_model, tmp_path):
    first, second = "first-secret", "second-secret"
    with interrupted(tiny_model, tmp_path, bodies(9, max_tokens=1), first, policy=Policy((first, second))) as begun:
        _, batch = begun
    with in_process(tiny_model, Gate, Policy((second, first)), state_dir=tmp_path) as server:
        mine, other = (server.openai().with_options(api_key=key) for key in (first, second))
        tenant = server.runner.held()[0].query.owner.tenant
        server.runner.open()
        batch = ended(mine, batch)
        mine.completions.create(model=str(tiny_model), prompt=[3] * 77, max_tokens=1)
        live = until(lambda: [row for row in server.runner.held() if len(row.query.prompt) == 77])[0].query.owner
        assert (live.tenant, live.background) == (tenant, False)
        assert (other.files.list().data, other.batches.list().data, len(mine.files.list().data)) == ([], [], 2)
        for attempt in other.batches.retrieve, other.batches.cancel, lambda id: other.batches.list(after=id):
            with pytest.raises(openai.NotFoundError):
                attempt(batch.id)
        for attempt in other.files.retrieve, other.files.content, other.files.delete:
            with pytest.raises(openai.NotFoundError):
                attempt(batch.output_file_id)
        with pytest.raises(openai.NotFoundError):
            other.batches.create(input_file_id=batch.input_file_id, endpoint=batch.endpoint, completion_window="24h")
    assert not any(b"secret" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


def test_a_batch_waits_for_its_own_model_and_says_when_the_arithmetic_has_changed(tiny_model, tmp_path):
    moved, tuned = (shutil.copytree(tiny_model, tmp_path / name) for name in ("moved", "tuned"))
    with torch.no_grad():
        (reference := load_reference(tuned)).model.layers[1].self_attn.v_proj.weight.add_(0.01)
    reference.save_pretrained(tuned)
    with interrupted(tiny_model, tmp_path / "state", bodies(9, max_tokens=1, model=tiny_model)) as (server, batch):
        unwanted = submit(server.openai(), batch_file(bodies(9)))
    with in_process(tuned, state_dir=tmp_path / "state") as server:
        (api := server.openai()).batches.cancel(unwanted.id)
        assert (ended(api, unwanted).status, ended(api, unwanted).errors) == ("cancelled", None)
        [error] = (held := api.batches.retrieve(batch.id)).errors.data
        assert (held.status, error.code, server.stats()["generation_tokens_total"]) == (
            "in_progress",
            "model_changed",
            0,
        )
        assert "differs in its weights;" in error.message
    with in_process(moved, state_dir=tmp_path / "state", dtype=DType.BFLOAT16, kernels=KernelChoice.TORCH) as server:
        batch = ended(server.openai(), batch)
    assert (batch.status, batch.errors, batch.request_counts.completed) == ("completed", None, 9)
    assert re.search("bits may differ.*dtype from float32 to bfloat16, the kernels from .* to torch", batch.warnings[0])


def test_a_disk_with_no_room_refuses_uploads_and_holds_a_batch_up(tiny_model, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("nemo_inference.protocols.openai.batches.manager.RETRY_SECONDS", 0.1)
    asked, usual = bodies(30, logprobs=20, max_tokens=20, ignore_eos=True), resource.getrlimit(resource.RLIMIT_FSIZE)
    with in_process(tiny_model, state_dir=tmp_path, max_batch_size=4, threads=1) as server:
        (api := server.openai()).files.list()
        try:
            resource.setrlimit(resource.RLIMIT_FSIZE, (150_000, usual[1]))
            for size, words in {200_000: "disk is full", 2_000_000: "temporary folder"}.items():
                with pytest.raises(openai.InternalServerError, match=words) as refusal:
                    api.files.create(file=b"a" * size, purpose="batch")
                assert refusal.value.status_code == 507
            assert not any((tmp_path / "data").iterdir())
            batch = once(api, submit(api, batch_file(asked)), lambda it: it.errors)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, usual)
        assert (batch.status, batch.errors.data[0].code) == ("in_progress", "disk_full")
        batch = ended(api, batch)
        assert batch.errors is None
        assert choices(api, batch) == live_choices(tiny, asked, batch.seed)


@pytest.mark.parametrize(("room", "keeps_answers"), [(150_000, True), (42_000, False)])
def test_a_batch_can_be_cancelled_on_a_full_disk_and_its_files_freed(tiny_model, tmp_path, room, keeps_answers):
    asked, usual = bodies(2000, logprobs=20, max_tokens=20, ignore_eos=True), resource.getrlimit(resource.RLIMIT_FSIZE)
    with in_process(tiny_model, Gate, state_dir=tmp_path, max_batch_size=4, threads=1) as server:
        for _ in range(45):
            server.runner.release()
        batch = once(api := server.openai(), submit(api, batch_file(asked)), lambda it: it.request_counts.completed > 3)
        try:
            resource.setrlimit(resource.RLIMIT_FSIZE, (room, usual[1]))
            api.batches.cancel(batch.id)
            batch = ended(api, batch)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, usual)
            server.runner.open()
        assert (batch.status, batch.errors.data[0].code) == ("cancelled", "disk_full")
        assert bool(batch.output_file_id) == keeps_answers
        for file in list(api.files.list()):
            api.files.delete(file.id)
        assert not any((tmp_path / "data").iterdir())


def test_a_second_server_on_a_folder_is_told_so(tiny_model, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    first = StateFolder(None)
    assert not first.path.exists()
    with closing(first.open()), job([{}], "serve", tiny_model, *SMALL, "--state-dir", first.path) as named:
        assert named.codes() == [1]
        assert named.log() == f"error: cannot use --state-dir {first.path}: another process is using it\n"
        second = StateFolder(None)
        assert "the Batch API is off for now" in caplog.text
    second.open().close()


def test_a_start_sweeps_a_crash_s_litter_and_nothing_else(tmp_path):
    (data := tmp_path / "data").mkdir()
    for name in "file-" + "0" * 32, f"batch_{'0' * 32}.sqlite", "notes.txt":
        (data / name).touch()
    StateFolder(tmp_path).state.close()
    assert [path.name for path in data.iterdir()] == ["notes.txt"]


@pytest.mark.parametrize(
    ("statement", "words"),
    [("PRAGMA user_version = 99", "a later release wrote it"), ("PRAGMA application_id = 0", "not nemo-inference's")],
)
def test_a_database_that_is_not_ours_to_read_is_left_alone(tmp_path, statement, words):
    StateFolder(tmp_path).state.close()
    with closing(sqlite3.connect(path := tmp_path / "state.sqlite")) as database:
        database.execute(statement)
    before = path.read_bytes()
    with pytest.raises(StartupError, match=words):
        StateFolder(tmp_path)
    assert path.read_bytes() == before
