"""The script's prompts, from its config and its file. No torch."""

import io
import json
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from nemo_inference.compat.script_config import ScriptConfig
from nemo_inference.errors import StartupError
from nemo_inference.protocols.nemo.schemas import Sentence
from nemo_inference.protocols.validation import first_problem

_SENTENCE: TypeAdapter[Sentence] = TypeAdapter(Sentence)


def gather(config: ScriptConfig) -> dict[str, Sentence]:
    """Each prompt, by the name that an error gives it."""
    prompts = {f"prompts[{n}]": prompt for n, prompt in enumerate(config.prompts or [])}
    if config.prompts_jsonl:
        prompts |= read_file(config.prompts_jsonl)
    if not prompts:
        raise StartupError("there is no prompt; give prompts or prompts_jsonl, or set server=True")
    return prompts


def read_file(path: str) -> dict[str, Sentence]:
    try:
        data = Path(path).expanduser().read_bytes()
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise StartupError(f"cannot read prompts_jsonl {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(error.encoding, "replace")
        number = io.StringIO(before, newline=None).read().count("\n") + 1
        raise StartupError(f"{path}, line {number}: it is not UTF-8; save the file as UTF-8") from None
    rows = enumerate(io.StringIO(text, newline=None), 1)
    lines = {f"{path}, line {n}": line.lstrip("\ufeff").strip() for n, line in rows}  # joined files keep each BOM
    if not (prompts := {name: _prompt(name, line) for name, line in lines.items() if line}):
        raise StartupError(f"prompts_jsonl {path} holds no prompt")
    return prompts


def _prompt(name: str, line: str) -> Sentence:
    try:
        return _SENTENCE.validate_json(line, strict=True)
    except ValidationError as error:
        if (first := error.errors()[0])["type"] == "json_invalid":
            cause = first["ctx"]["error"].replace("line 1 ", "")
            hint = "" if line.startswith(('"', "[", "{")) else "; a text goes in double quotes"
            raise StartupError(f"{name}: it is not one JSON value ({cause}){hint}") from None
        raise StartupError(str(first_problem(error, within=name))) from None
