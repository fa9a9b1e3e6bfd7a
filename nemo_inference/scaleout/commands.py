"""Takes a command to every replica and worker, and a replica that starts again through the commands that it missed."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from nemo_inference.command import Command, CommandPhase, ModelState, RankAnswer
from nemo_inference.engine.buffer import BatchBuffer
from nemo_inference.engine.commands import Commander
from nemo_inference.errors import EngineStoppedError, StartupError
from nemo_inference.scaleout.members import JobMember, Members
from nemo_inference.settings import Settings

_FileStamps = list[tuple[str, int, int]]


class JobCommander(Commander):
    """A member joins while it holds `lock`, so it misses no command."""

    def __init__(self, buffer: BatchBuffer, members: Members, settings: Settings) -> None:
        super().__init__(buffer, 0)
        self._members = members
        paths = [settings.model, *(entry.partition("=")[2] for entry in settings.lora)]
        self._first_files = {path: _stamps(path) for path in paths}
        self._model_path = settings.model
        self._files: dict[bytes, _FileStamps] = {}  # as they were when each command of the history read them

    @property
    def has_new_weights(self) -> bool:
        return any(command.clears_cache and _path(command) for command in self.history)

    def run(self, command: Command) -> list[Any]:
        with self.lock:
            stamps = _stamps(_path(command))
            results = super().run(command)
            known = self._files | {command.encode(): stamps}
            self._files = {key: known[key] for key in map(Command.encode, self.history)}
            return results

    def catch_up(self, replica: JobMember) -> None:
        """It must not serve other weights or adapters than its peers, as it would if their files had changed."""
        for command in self.history:
            for phase in CommandPhase.CHECK, CommandPhase.APPLY:
                answers = self._members.ask(replica, "order", phase, command.encode()).result()
                if error := next(filter(None, (RankAnswer(*it).error for it in answers)), None):
                    raise StartupError(error)
        files = [it for it in self._first_files.items() if not (it[0] == self._model_path and self.has_new_weights)]
        for path, stamps in [*files, *((_path(it), self._files[it.encode()]) for it in self.history)]:
            if _stamps(path) != stamps:
                raise StartupError(f"{path} has changed since the other replicas read it")

    def _everywhere(self, phase: CommandPhase, command: Command) -> list[RankAnswer]:
        if not (answers := self._ask_all(False, "order", phase, command.encode())):
            raise EngineStoppedError("the server has no replica left")
        return [RankAnswer(*answer) for its in answers for answer in its]

    def _pause(self) -> None:
        workers = [self._members.ask(it, "pause") for it in self._members.serving(True)]
        super()._pause()
        _results(workers)

    def _resume(self, state: ModelState) -> None:
        super()._resume(state)
        self._ask_all(True, "resume", state)

    def _ask_all(self, workers: bool, name: str, *arguments: object) -> list[Any]:
        return _results([self._members.ask(it, name, *arguments) for it in self._members.serving(workers)])


def _results(answers: Sequence[Any]) -> list[Any]:
    """Of the members that are not lost meanwhile."""
    results = []
    for answer in answers:
        with suppress(EngineStoppedError):
            results.append(answer.result())
    return results


def _path(command: Command) -> str:
    return getattr(command, "path", None) or ""


def _stamps(path: str) -> _FileStamps:
    """The size and time of a file, or of each file that is not hidden in a folder."""
    root, stamps = Path(os.path.expanduser(path)), []
    with suppress(OSError):
        for file in sorted(root.rglob("*")) if path and root.is_dir() else [root]:
            if file.is_file() and not any(part.startswith(".") for part in file.relative_to(root).parts):
                stamps.append((str(file), (found := file.stat()).st_size, found.st_mtime_ns))
    return stamps
