"""What the GPU back end needs of a machine, with the cure for each thing that is missing."""

import os
import re
import shutil
import stat
import sysconfig
import tempfile
from contextlib import suppress
from pathlib import Path

import torch

from nemo_inference.errors import StartupError

WITHOUT_TRITON = "--kernels torch runs without the Triton kernels, slowly and without batch invariance"

_OLDEST_TRITON = (3, 6)
_OLDEST_DRIVERS = {"12": 525, "13": 580}  # by CUDA's major version
_OTHER_TEMPORARY_FOLDER = Path("/var/tmp")
_DEVICES, _DRIVER = Path("/dev"), Path("/proc/driver/nvidia/version")


def unusable_gpu() -> str:
    """If torch finds no GPU although the machine has one, the cause and the cure. Hiding every GPU is no fault."""
    if torch.cuda.is_available() or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return ""
    if not any(_DEVICES.glob("nvidia[0-9]*")):
        return ""
    if not (cuda := torch.version.cuda):
        return f"torch {torch.__version__} was built without CUDA; install a CUDA build of torch"
    driver, oldest = _driver_version(), _OLDEST_DRIVERS.get(cuda.partition(".")[0], 0)
    if driver and int(driver.partition(".")[0]) < oldest:
        return (
            f"torch was built for CUDA {cuda}, which needs NVIDIA driver {oldest} or later, and this machine has "
            f"{driver}; update the driver, or install a build of torch for an earlier CUDA"
        )
    cause = "it finds no device"
    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError) as error:
        cause = one_line(error)
    return f"CUDA does not start ({cause}); check nvidia-smi and CUDA_VISIBLE_DEVICES"


def prepare_triton() -> None:
    """Refuse a Triton that cannot compile the kernels, and choose its cache."""
    import triton

    if tuple(map(int, triton.__version__.split(".")[:2])) < _OLDEST_TRITON:
        oldest = ".".join(map(str, _OLDEST_TRITON))
        raise StartupError(
            f"Triton {triton.__version__} cannot compile the GPU kernels; install torch 2.11 or later, which brings "
            f"Triton {oldest} or later; {WITHOUT_TRITON}"
        )
    if not {"TRITON_CACHE_DIR", "TRITON_HOME"} & os.environ.keys() and (folder := _local_cache()):
        os.environ["TRITON_CACHE_DIR"] = str(folder)
    try:
        triton.runtime.driver.active.get_current_target  # noqa: B018 (the first use compiles a C module)
    except Exception as error:
        raise StartupError(f"Triton cannot start: {_missing_tool() or one_line(error)}; {WITHOUT_TRITON}") from error


def one_line(error: BaseException) -> str:
    """Its end, where a compiler's long message has the cause."""
    return " ".join(str(error).split())[-400:] or type(error).__name__


def _driver_version() -> str | None:
    with suppress(OSError):
        if found := re.search(r"^NVRM version:.*?\s(\d+\.[\d.]+)\s", _DRIVER.read_text()):
            return found[1]
    return None


def _missing_tool() -> str:
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(map(shutil.which, compilers)):
        return f"it needs a C compiler, and finds no {' or '.join(compilers)}; install gcc, or name another in CC"
    if not (header := Path(sysconfig.get_path("include"), "Python.h")).exists():
        return f"it needs {header}; install Python's headers (python3-dev or python3-devel)"
    return ""


def _local_cache() -> Path | None:
    """Triton's default is in the home folder, where ranks that compile at once trip over each other on NFS.
    Triton loads libraries from its cache, so the folder must allow that, and nobody else may write to it."""
    for parent in tempfile.gettempdir(), _OTHER_TEMPORARY_FOLDER:
        with suppress(OSError):
            (folder := Path(parent, f"nemo-inference-triton-{os.getuid()}")).mkdir(0o700, exist_ok=True)
            found = folder.lstat()
            is_private = stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid() and not found.st_mode & 0o022
            if is_private and not os.statvfs(folder).f_flag & os.ST_NOEXEC:
                return folder
    return None
