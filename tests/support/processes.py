"""A server's processes, as /proc shows them."""

import os
from contextlib import suppress
from pathlib import Path


def processes_of(pid):
    """The name of the process and of each of its live descendants, by id."""
    found = {}
    with suppress(OSError):
        if Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z":
            found[pid] = Path(f"/proc/{pid}/comm").read_text().strip()
        for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
            found |= processes_of(int(child))
    return found


def cpu_seconds(pid):
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
