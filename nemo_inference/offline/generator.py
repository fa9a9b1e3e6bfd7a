"""`Generator`: offline generation from Python."""

import atexit
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any, Self, TypeVar

from pydantic import TypeAdapter
from pydantic_core import PydanticSerializationError, from_json, to_json

from nemo_inference.checkpoints.live import live_tensors
from nemo_inference.cluster import launcher, parent_watchdog
from nemo_inference.command import Offer, Sleep, Wake
from nemo_inference.errors import InvalidRequestError, StartupError, as_value_errors
from nemo_inference.frontend.adapters import load_adapter, unload_adapter
from nemo_inference.frontend.model import LoadedModel
from nemo_inference.frontend.startup import template_text
from nemo_inference.frontend.updates import update_weights
from nemo_inference.offline.prompts import check_defaults, to_line, to_request, with_defaults
from nemo_inference.offline.spmd import Spmd
from nemo_inference.protocols.openai.batches.answering import Answers, OfflineJobs
from nemo_inference.protocols.openai.batches.requests import JobRequest, new_seed
from nemo_inference.settings import Settings

T = TypeVar("T")

_OPTIONS = Settings.__annotations__.keys() - {"model", "nodes", "batch_wait_ms", "max_queue"}


class Generator:
    """Loads a model. The keywords are the model and layout options of `nemo-inference generate`.

    With several ranks, every rank runs the program up to here. Only rank 0 goes on; the others work for it, and exit.
    With `spmd`, every rank goes on. All then make the same calls in the same order, and get rank 0's results.
    """

    def __init__(self, model: str | os.PathLike[str] = Settings.model, *, spmd: bool = False, **options: Any) -> None:
        with as_value_errors():
            settings = _settings(os.fspath(model), options)
            launcher.check_size(settings.layout.size, str(settings.layout))
            parent_watchdog.start()
            loaded = LoadedModel(settings)
            self._spmd = Spmd(loaded) if spmd and loaded.ranks.size > 1 else None
            if loaded.ranks.rank and not spmd:
                loaded.runner.follow()
                raise SystemExit(0)
            self._loaded: LoadedModel | None = loaded
            self._jobs = None if loaded.ranks.rank else OfflineJobs(loaded.start())
        atexit.register(self.close)

    def generate(
        self, prompts: Iterable[Any], *, chat: bool = False, seed: int | None = None, **fields: Any
    ) -> list[dict[str, Any]]:
        """A result for each prompt, in order. `fields` are those of an OpenAI request, such as `max_tokens`.

        A prompt is a text, token ids, a list of messages, or a dict with `prompt` or `messages` and its own fields.
        Token ids may be a numpy array, a tensor, or `{"prompt_token_ids": ids}`. With `chat`, a text is a user's
        message. A prompt that the model cannot answer has an `error` in its result.
        """
        return self._call(lambda: [result for _, result in sorted(self._results(prompts, chat, seed, fields))])

    def as_completed(
        self, prompts: Iterable[Any], *, chat: bool = False, seed: int | None = None, **fields: Any
    ) -> Iterator[dict[str, Any]]:
        """As `generate`, but yields each result soon after it is finished. Its `index` says which prompt's it is.

        Prompts that are still running when the iterator is dropped are cancelled.
        """
        if self._spmd:
            raise ValueError("as_completed cannot be used with spmd; call generate")
        return (result for _, result in self._results(prompts, chat, seed, fields))

    def update_weights(self, named_tensors: Any, *, weight_version: str | None = None) -> str:
        """Replace some or all of the weights, and return their version. After a `ValueError`, nothing has changed.

        `named_tensors` is a mapping or pairs, with Hugging Face's or Megatron's names, or a module that has them.
        With `spmd`, each rank gives its own part of a megatron-core `GPTModel`.
        """
        model = self._model()
        with as_value_errors(), ExitStack() as stack:
            try:
                live = live_tensors(named_tensors, model.checkpoint)
                mine: Any = stack.enter_context(model.runner.updates.offering(live))
            except StartupError as error:
                mine = str(error)  # the other ranks must raise it too
            everyone = self._spmd.gather(_plain(mine)) if self._spmd else [mine]
            if problem := next((it for it in everyone if isinstance(it, str)), None):
                raise ValueError(problem)
            offers = TypeAdapter(list[Offer]).validate_python(everyone) if self._spmd else everyone
            return self._call(
                lambda: update_weights(model.frontend.engine, weight_version, None, offers, live.is_model)
            )

    def update_weights_from_disk(self, path: str | os.PathLike[str], *, weight_version: str | None = None) -> str:
        """As `update_weights`, from a checkpoint of the same model, which every rank can read."""
        return self._call(lambda: update_weights(self._model().frontend.engine, weight_version, os.fspath(path)))

    def sleep(self, *, weights: bool = False) -> None:
        """Give the KV cache's memory back until `wake`. With `weights`, theirs too, and an update must replace all."""
        self._call(lambda: self._model().frontend.engine.commands.run(Sleep(bool(weights))))

    def wake(self) -> None:
        self._call(lambda: self._model().frontend.engine.commands.run(Wake()))

    def load_lora_adapter(self, name: str, path: str | os.PathLike[str]) -> None:
        """Load a LoRA adapter from disk. A prompt or a call then chooses it with the field `model`."""
        self._call(lambda: load_adapter(self._model().frontend, name, os.fspath(path)))

    def unload_lora_adapter(self, name: str) -> None:
        self._call(lambda: unload_adapter(self._model().frontend, name))

    def _model(self) -> LoadedModel:
        if not self._loaded:
            raise ValueError("the generator is closed")
        return self._loaded

    def _call(self, work: Callable[[], T]) -> T:
        """Rank 0's result."""
        work = as_value_errors()(work)
        return self._spmd.call(work) if self._spmd else work()

    def _results(
        self, prompts: Iterable[Any], chat: bool, seed: int | None, fields: dict[str, Any]
    ) -> Iterator[tuple[int, dict[str, Any]]]:
        """Checks the arguments at once. Generation begins with the iteration."""
        if not self._jobs:
            raise ValueError("the generator is closed")
        if isinstance(prompts, str | dict):
            raise TypeError("prompts must be a list; put a single prompt in one")
        try:
            fields, seed = _plain(fields), _plain(seed)
            check_defaults(fields | {"seed": seed}, chat)
        except (InvalidRequestError, PydanticSerializationError) as error:
            raise ValueError(str(error)) from None
        requests = [with_defaults(_request(n, prompt, chat), fields) for n, prompt in enumerate(prompts)]
        return _lines(self._jobs.answers(requests, new_seed() if seed is None else seed))

    def close(self) -> None:
        """Stop the engine and the other ranks, and let the model's memory go."""
        loaded, spmd = self._loaded, self._spmd
        self._loaded = self._jobs = self._spmd = None
        atexit.unregister(self.close)
        if not loaded:
            return
        if spmd.join() if spmd and loaded.ranks.rank else loaded.stop(patience=loaded.settings.step_timeout):
            runner = loaded.runner
            del loaded, spmd  # a vision tower goes with them
            runner.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _settings(model: str, options: dict[str, Any]) -> Settings:
    if unknown := sorted(options.keys() - _OPTIONS):
        raise TypeError(f"Generator has no option {unknown[0]}; it has {', '.join(sorted(_OPTIONS))}")
    if isinstance(adapters := options.get("lora"), Mapping):
        if any("=" in name for name in adapters):
            raise ValueError("--lora: a name cannot hold =")
        options = options | {"lora": [f"{name}={os.fspath(path)}" for name, path in adapters.items()]}
    settings = TypeAdapter(Settings).validate_python({"model": model, **options})
    return replace(settings, chat_template=template_text(settings.chat_template))


def _plain(value: object) -> Any:
    """As it would come out of JSON, with arrays and tensors as lists."""

    def listed(array: Any) -> Any:
        if not hasattr(array, "tolist"):
            raise TypeError(f"a {type(array).__name__} cannot be part of a request")
        return array.tolist()

    return from_json(to_json(value, fallback=listed))


def _lines(answers: Answers) -> Iterator[tuple[int, dict[str, Any]]]:
    with closing(answers):
        for ended in answers:
            yield from ((request.position, _plain(to_line(request, response))) for request, response in ended)


def _request(position: int, prompt: object, chat: bool) -> JobRequest:
    try:
        return to_request(position, _plain(prompt), chat)
    except (InvalidRequestError, PydanticSerializationError) as error:
        raise ValueError(f"prompts[{position}]: {error}") from None
