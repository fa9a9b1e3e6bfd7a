"""The command line. It imports no torch until the arguments and the port are known to be good."""

import logging
from dataclasses import replace
from inspect import signature
from pathlib import Path
from typing import Annotated

import typer

from nemo_inference import __version__
from nemo_inference.cli.bench import bench
from nemo_inference.cli.command import add_command
from nemo_inference.cli.convert import convert
from nemo_inference.cli.generate import generate
from nemo_inference.cli.inspection import inspect
from nemo_inference.cli.options import option, with_settings
from nemo_inference.cluster import launcher
from nemo_inference.environment import LOG_OPTIONS, warn_of_unread
from nemo_inference.frontend.startup import enter_rank, one_line_errors, quick_start
from nemo_inference.jobs.folder import StateFolder
from nemo_inference.scaleout.plan import MOST_WORKERS, ServerPlan, default_workers
from nemo_inference.server.listener import Listener
from nemo_inference.server.policy import Policy
from nemo_inference.settings import Settings

log = logging.getLogger(__name__)

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"nemo-inference {__version__}")
        raise typer.Exit


@app.callback()
def _commands(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version and exit.", callback=_show_version, is_eager=True)
    ] = False,
) -> None:
    """A text-generation server whose answers never depend on who else is in the batch."""


@with_settings
def serve(
    settings: Settings,
    host: Annotated[str, option("host", "The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, option("port", "The port; 0 takes a free one.", min=0, max=65535)] = 5555,
    listen_while_loading: Annotated[
        bool, option("listen_while_loading", "Open the port at once. Until the model is ready, all but /livez get 503.")
    ] = False,
    batch_wait_ms: Annotated[
        float, option("batch_wait_ms", "How long an idle engine waits for more queries.")
    ] = Settings.batch_wait_ms,
    max_queue: Annotated[
        int, option("max_queue", "The most sequences that wait beyond a full batch.")
    ] = Settings.max_queue,
    max_per_client: Annotated[
        int | None, option("max_per_client", "The most sequences of one client's, running and waiting.")
    ] = None,
    request_timeout: Annotated[
        float | None, option("request_timeout", "Seconds after which a request, queued or running, gets 504.")
    ] = None,
    shutdown_grace: Annotated[
        float, option("shutdown_grace", "Seconds in which accepted queries may finish after SIGTERM.")
    ] = Policy.shutdown_grace,
    api_key: Annotated[
        list[str] | None, option("api_key", "A key that callers must bring. Repeat it for several.")
    ] = None,
    admin_key: Annotated[
        str | None, option("admin_key", "Adds the routes that change the model, which take this key alone.")
    ] = None,
    public_metrics: Annotated[bool, option("public_metrics", "/metrics needs no API key.")] = False,
    allow_origin: Annotated[
        list[str] | None, option("allow_origin", "An origin whose pages may call, or *. Repeat it for several.")
    ] = None,
    state_dir: Annotated[
        Path | None,
        option("state_dir", "For the Batch API, if not nemo-inference in $XDG_STATE_HOME or ~/.local/state."),
    ] = None,
    http_workers: Annotated[
        int | None,
        option("http_workers", "Processes that share the port, if not one for each replica.", min=1, max=MOST_WORKERS),
    ] = None,
    exit_on_replica_loss: Annotated[
        bool, option("exit_on_replica_loss", "End the job when one replica is lost, so that it can be requeued.")
    ] = False,
) -> None:
    """Serve a model over HTTP."""
    leads = enter_rank()
    warn_of_unread([*signature(serve).parameters, *LOG_OPTIONS], "serve")
    settings = replace(settings, batch_wait_ms=batch_wait_ms, max_queue=max_queue)
    keys, origins = tuple(api_key or ()), tuple(allow_origin or ())
    policy = Policy(
        keys, origins, max_per_client, request_timeout, shutdown_grace, admin_key, public_metrics
    ).for_serving()
    launcher.check_size(settings.layout.size, str(settings.layout))
    claims = (Listener(host, port), StateFolder(state_dir)) if leads else None
    plan = ServerPlan(settings, policy, http_workers or default_workers(settings), exit_on_replica_loss)
    if claims and listen_while_loading and plan.is_one_server_process:
        claims[0].listen_while_loading()
    log.info("loading %s", settings.model)
    if not plan.is_one_server_process:
        from nemo_inference.scaleout import launch

        return launch.lead(plan, *claims, listen_while_loading) if claims else launch.follow(plan)
    with quick_start():
        from nemo_inference.frontend.model import LoadedModel
        from nemo_inference.server import serving

        model = LoadedModel(settings)
    if claims:
        serving.lead(model, policy, *claims)
    else:
        model.runner.follow()


add_command(app, serve)
add_command(app, generate)
add_command(app, bench)
add_command(app, convert, timed=False)
add_command(app, inspect, timed=False)


def main() -> None:
    with one_line_errors():
        app()
