"""The options for a model and its layout, which `serve` and `generate` share."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

from nemo_inference.cli.models import LENGTH_HELP, MODEL_HELP, REVISION_HELP, TOKENIZER_HELP
from nemo_inference.environment import variable
from nemo_inference.frontend.startup import template_text
from nemo_inference.settings import DType, KernelChoice, Quantize, Settings

_ALIASES = {  # vLLM's names
    "tensor_parallel": ("--tensor-parallel-size", "-tp"),
    "pipeline_parallel": ("--pipeline-parallel-size", "-pp"),
    "data_parallel": ("--data-parallel-size", "-dp"),
    "max_batch_size": ("--max-num-seqs",),
    "gpu_memory_fraction": ("--gpu-memory-utilization",),
    "quantize": ("--quantization",),
}
_SWITCH_ALIASES = {"expert_parallel": "enable-expert-parallel", "prefix_cache": "enable-prefix-caching"}


def option(name: str, help: str, *spellings: str, **more: Any) -> Any:
    return typer.Option(*spellings, envvar=variable(name), help=help, **more)


def _option(name: str, help: str, **more: Any) -> Any:
    flag = name.replace("_", "-")
    spellings = [f"--{flag}", *_ALIASES[name]] if name in _ALIASES else []
    spellings += [f"--{it}/--no-{it}" for it in (flag, _SWITCH_ALIASES[name])] if name in _SWITCH_ALIASES else []
    return option(name, help, *spellings, rich_help_panel="The model and its layout", **more)


def _options(
    model: Annotated[str, typer.Argument(envvar=variable("model"), help=MODEL_HELP)] = Settings.model,
    dtype: Annotated[DType, _option("dtype", "Of the weights and the cache; auto is as stored.")] = Settings.dtype,
    quantize: Annotated[Quantize, _option("quantize", "Round the weights at load.")] = Settings.quantize,
    tokenizer: Annotated[str | None, _option("tokenizer", TOKENIZER_HELP)] = None,
    revision: Annotated[str | None, _option("revision", REVISION_HELP)] = None,
    max_model_len: Annotated[int | None, _option("max_model_len", LENGTH_HELP)] = None,
    generation_config: Annotated[
        bool, _option("generation_config", "Apply the model's own sampling defaults where a request gives none.")
    ] = False,
    served_model_name: Annotated[
        str | None, _option("served_model_name", "The model's name in the API, if not MODEL.")
    ] = None,
    chat_template: Annotated[
        str | None, _option("chat_template", "A Jinja file, or the template itself, if not the model's.")
    ] = None,
    separate_reasoning: Annotated[
        bool, _option("separate_reasoning", "A chat completion's thought goes in its own field, and not in content.")
    ] = False,
    lora: Annotated[
        list[str] | None,
        _option("lora", "A LoRA adapter, which `model` then chooses. Repeat it for several.", metavar="NAME=PATH"),
    ] = None,
    tensor_parallel: Annotated[
        int, _option("tensor_parallel", "Ranks that share each layer.")
    ] = Settings.tensor_parallel,
    pipeline_parallel: Annotated[
        int, _option("pipeline_parallel", "Stages, each with some of the layers.")
    ] = Settings.pipeline_parallel,
    data_parallel: Annotated[
        int, _option("data_parallel", "Replicas of the model, behind the one port.")
    ] = Settings.data_parallel,
    expert_parallel: Annotated[
        bool,
        _option("expert_parallel", "Deal whole experts among the tensor-parallel ranks, instead of splitting each."),
    ] = False,
    tp_invariant: Annotated[
        bool, _option("tp_invariant", "Give the same bits at every tensor-parallel size, a little more slowly.")
    ] = False,
    join_timeout: Annotated[
        int, _option("join_timeout", "Seconds to wait for every rank to arrive.")
    ] = Settings.join_timeout,
    rank_timeout: Annotated[
        int, _option("rank_timeout", "Seconds for which a rank may be silent.")
    ] = Settings.rank_timeout,
    max_batch_size: Annotated[
        int, _option("max_batch_size", "The most sequences in a replica's step.")
    ] = Settings.max_batch_size,
    kv_cache_tokens: Annotated[
        int | None, _option("kv_cache_tokens", "The size of the KV cache, if not from the memory at hand.")
    ] = None,
    prefix_cache: Annotated[
        bool, _option("prefix_cache", "Prefix caching: compute what prompts start with only once.")
    ] = Settings.prefix_cache,
    speculation: Annotated[
        bool, _option("speculation", "Speculative decoding, with draft tokens from a query's own text.")
    ] = Settings.speculation,
    draft_model: Annotated[
        str | None, _option("draft_model", "A smaller model with the same vocabulary, for speculative decoding.")
    ] = None,
    gpu_memory_fraction: Annotated[
        float | None, _option("gpu_memory_fraction", "The share of a GPU's free memory to fill, if not 0.9.")
    ] = None,
    random_weights: Annotated[
        bool, _option("random_weights", "Read no weights. MODEL needs only config.json, or is a shape like llama-3-8b.")
    ] = False,
    kernels: Annotated[KernelChoice, _option("kernels", "The back end, or one CPU path.")] = Settings.kernels,
    threads: Annotated[int | None, _option("threads", "For each rank, if not its share of the cores.")] = None,
) -> None:
    """Typer reads them from this signature. Each has the name of its field in `Settings`."""


SHARED = inspect.signature(_options).parameters


def _model_option(
    context: typer.Context,
    named_model: Annotated[
        str | None, typer.Option("--model", help="In place of MODEL.", rich_help_panel="The model and its layout")
    ] = None,
) -> None:
    """More of the signature."""


def _take_model_option(arguments: dict[str, Any]) -> None:
    """With --model, what was read as MODEL is the first prompt, for a command that takes any."""
    source, model = arguments.pop("context").get_parameter_source("model"), arguments.pop("named_model")
    if model is None:
        return
    if source.name == "COMMANDLINE":
        if "prompts" not in arguments:
            raise typer.BadParameter("give MODEL or --model, and not both", param_hint="--model")
        arguments["prompts"] = [arguments["model"], *(arguments["prompts"] or ())]
    arguments["model"] = model


def with_settings(command: Callable[..., None]) -> Callable[..., None]:
    """Puts these options in the place of a command's first parameter, which gets them as `Settings`."""
    (model, *options), (_, *own) = SHARED.values(), inspect.signature(command).parameters.values()

    def run(**arguments: Any) -> None:
        _take_model_option(arguments)
        arguments["lora"] = tuple(arguments["lora"] or ())
        arguments["chat_template"] = template_text(arguments["chat_template"])
        command(Settings(**{name: arguments.pop(name) for name in SHARED}), **arguments)

    context, named_model = inspect.signature(_model_option).parameters.values()
    parameters = [context, model, *own, named_model, *options]
    run.__name__, run.__doc__ = command.__name__, command.__doc__
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    vars(run)["__signature__"] = inspect.Signature(parameters)
    return run
