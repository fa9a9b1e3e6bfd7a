"""Opens a model on every rank, starts rank 0's engine, and stops it. Every way in does all three through here."""

import logging
import os
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NoReturn

import torch

from nemo_inference import __version__
from nemo_inference.adapter import OWN_ADAPTER, adapter_name, named_adapters
from nemo_inference.checkpoints.checkpoint import Checkpoint
from nemo_inference.checkpoints.fingerprint import model_fingerprint
from nemo_inference.cluster.job import join
from nemo_inference.cluster.launcher import assigned
from nemo_inference.description import Description
from nemo_inference.engine.buffer import BatchBuffer
from nemo_inference.engine.grammar import GrammarCompiler
from nemo_inference.engine.loop import Engine
from nemo_inference.engine.scheduler import Scheduler
from nemo_inference.frontend.conversations import ToolTemplate
from nemo_inference.frontend.frontend import Frontend
from nemo_inference.frontend.images import Images
from nemo_inference.frontend.nemo_templates import templates
from nemo_inference.frontend.opening import laid_out, open_model
from nemo_inference.frontend.prompts import PromptEncoder
from nemo_inference.frontend.sampling_defaults import read_defaults
from nemo_inference.host import processor_name
from nemo_inference.jobs.fingerprint import Fingerprint
from nemo_inference.kernels.choice import Backend
from nemo_inference.model.cache_groups import cache_groups
from nemo_inference.runner.describing import describe
from nemo_inference.runner.runner import ModelRunner
from nemo_inference.settings import Settings
from nemo_inference.step import Runner

log = logging.getLogger(__name__)

_LAST_STEP_SECONDS = 5


class LoadedModel:
    """Rank 0 calls `start` and `stop`, as often as it likes. The other ranks are in `runner.follow` meanwhile."""

    frontend: Frontend  # with the engine that was started last

    def __init__(
        self, settings: Settings, checkpoint: Checkpoint | None = None, backend: Backend | None = None
    ) -> None:
        if not checkpoint and (layout := settings.layout).size > 1 and assigned():
            join(layout.size, str(layout), settings.nodes, settings.join_timeout)  # so the others learn of a failure
        checkpoint = checkpoint or open_model(settings)
        checkpoint = replace(checkpoint, architecture=laid_out(settings, checkpoint.architecture))
        self.settings, self.checkpoint = settings, checkpoint
        self._sampling_defaults = read_defaults(checkpoint.generation_config, settings.generation_config)
        self.runner = ModelRunner(self.checkpoint, settings, backend)
        self.ranks = self.runner.ranks
        self._watch: ExitStack | None = None

    def make_frontend(self, replicas: Sequence[Runner] = ()) -> Frontend:
        """With a new engine, which does not yet have the ranks. `replicas` stand in for the runner's own."""
        engine = start_engine(self.settings, self.checkpoint, replicas or self.runner.replicas)
        self.frontend = replace(self.frontend, engine=engine) if hasattr(self, "frontend") else self._build(engine)
        return self.frontend

    def start(self, replicas: Sequence[Runner] = ()) -> Frontend:
        """From now until `stop`, the engine has the ranks, and fails if one of them is lost."""
        frontend, self._watch = self.make_frontend(replicas), ExitStack()
        self._watch.enter_context(self.ranks.working(frontend.engine.fail))
        return frontend

    def stop(self, grace: float = 0, patience: float = _LAST_STEP_SECONDS) -> bool:
        """Accepted queries get `grace` seconds to finish, and then the last step gets `patience`.

        Returns whether that step has ended. If so, and the engine has not failed, the other ranks stop following.
        """
        (engine := self.frontend.engine).finish(time.monotonic() + grace)
        if (has_ended := engine.join(patience)) and self._watch:
            self._watch.close()
            self._watch = None
            if not engine.failed:
                self.ranks.send_stop()
        return has_ended

    def fingerprint(self, longest_prompt: int | None = None) -> Fingerprint:
        """Jobs store it, so its keys and the form of their values must stay as they are."""
        engine = describe(self.settings, self.runner)
        device = torch.cuda.get_device_name(self.ranks.device) if engine.device == "cuda" else "a CPU"
        arithmetic = {
            "dtype": engine.dtype,
            "quantisation": engine.quantize,
            "stored quantisation": self.checkpoint.quantization or "none",
            "tensor-parallel size": "any" if self.settings.tp_invariant else self.settings.tensor_parallel,
            "expert parallelism": self.settings.expert_parallel,
            "kernels": f"{engine.kernels} on {device}",
            "longest prompt": longest_prompt or self.frontend.prompts.longest_prompt,
            "version": __version__,
        }
        if compiler := self.runner.stage.model.kernels.compiler:
            arithmetic["compiler"] = compiler
        if self.checkpoint.vision:  # whose norms, activations and convolution are torch's
            arithmetic["vision tower"] = f"torch {torch.__version__} on {processor_name()}"
        model = model_fingerprint(self.checkpoint, self.settings.chat_template)
        checksums = {"": None} | self.runner.adapter_checksums
        model |= {f"adapter {name}".rstrip(): digest for name, digest in checksums.items()}
        return Fingerprint(model | {"sampling defaults": self._sampling_defaults}, arithmetic)

    def _build(self, engine: Engine) -> Frontend:
        description, longest = describe(self.settings, self.runner), engine.schedulers[0].longest_prompt
        return build_frontend(self.settings, self.checkpoint, engine, description, longest, self._sampling_defaults)


def build_frontend(
    settings: Settings,
    checkpoint: Checkpoint,
    engine: Engine,
    description: Description,
    longest: int,
    defaults: Mapping[str, Any],
) -> Frontend:
    """`longest` is the longest prompt that the engine takes, and `defaults` are those of `read_defaults`."""
    tokenizer, images = checkpoint.tokenizer, Images.of(checkpoint, settings)
    chat, nemo_chat = [checkpoint.chat_template] * 2 if settings.chat_template else templates(checkpoint)
    tools = ToolTemplate(chat, tokenizer)
    return Frontend(
        name=settings.served_model_name or settings.model,
        architecture=checkpoint.architecture,
        tokenizer=tokenizer,
        eos_ids=checkpoint.eos_ids,
        prompts=PromptEncoder(checkpoint.architecture, tokenizer, tools, nemo_chat, images, longest),
        grammars=GrammarCompiler(tokenizer.to_json(), checkpoint.eos_ids),
        engine=engine,
        description=description,
        for_nemo_clients=bool(checkpoint.nemo_config),
        takes_any_name=bool(checkpoint.nemo_config) and not settings.served_model_name,
        sampling_defaults=defaults,
        separate_reasoning=settings.separate_reasoning,
        own_adapter=OWN_ADAPTER if checkpoint.adapter else "",
        first_adapters={adapter_name(id): id for id in named_adapters(settings)},
    )


def start_engine(settings: Settings, checkpoint: Checkpoint, replicas: Sequence[Runner]) -> Engine:
    buffer = BatchBuffer(settings.max_batch_size, settings.max_queue, settings.batch_wait_ms / 1000, len(replicas))
    return Engine(buffer, [(make_scheduler(settings, checkpoint, runner), runner) for runner in replicas])


def make_scheduler(settings: Settings, checkpoint: Checkpoint, runner: Runner) -> Scheduler:
    length = checkpoint.architecture.context_length
    return Scheduler(
        *(runner.cache_blocks, length, settings.max_batch_size, runner.step_tokens, runner.stages),
        prefix_cache=settings.prefix_cache,
        draft_budget=runner.draft_budget if settings.speculation else 0,
        draft_model=runner.draft_model,
        windows=cache_groups(checkpoint.architecture).windows,
        cache_states=runner.cache_states,
    )


def exit_in_a_step(code: int) -> NoReturn:
    """For when `stop` returns False: Python cannot shut down around a thread that is in a kernel or a collective."""
    log.warning("leaving a step unfinished")
    os._exit(code)
