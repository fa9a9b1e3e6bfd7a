"""What every command has: the log's options, and help that fits a narrow terminal."""

import inspect
from collections import defaultdict
from collections.abc import Callable
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from nemo_inference.cli.options import option
from nemo_inference.frontend.logs import LogFormat, LogLevel, set_up_log


class _Command(TyperCommand):
    """Typer's tables cut long names short, and its plain help, which wraps them, has no sections."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections = defaultdict(list)
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                kind = f"{parameter.param_type_name.title()}s"
                sections[getattr(parameter, "rich_help_panel", None) or kind].append(record)
        for title, records in sections.items():
            with formatter.section(title):
                formatter.write_dl(records, col_max=24)


def _log_option(name: str, help: str) -> Any:
    return option(name, help, case_sensitive=False, rich_help_panel="The log")


def _log_options(
    log_format: Annotated[LogFormat, _log_option("log_format", "With json, each line is an object.")] = LogFormat.TEXT,
    log_level: Annotated[LogLevel, _log_option("log_level", "The least that is logged.")] = LogLevel.INFO,
) -> None:
    """Typer reads them from this signature."""


def add_command(app: typer.Typer, command: Callable[..., None], timed: bool = True) -> None:
    """If it is `timed`, the lines of its text log begin with the time."""

    def run(log_format: LogFormat, log_level: LogLevel, **arguments: Any) -> None:
        set_up_log(log_format, log_level, timed)
        command(**arguments)

    parameters = [it for function in (command, _log_options) for it in inspect.signature(function).parameters.values()]
    run.__name__, run.__doc__ = command.__name__, command.__doc__
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    vars(run)["__signature__"] = inspect.Signature(parameters)
    app.command(cls=_Command)(run)
