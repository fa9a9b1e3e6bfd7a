#!/usr/bin/env python3
"""NeMo's script, with the keys of conf/megatron_gpt_inference.yaml. See docs/from-nemo.md.

Under a Python that lacks nemo-inference, it sets the checkout's .venv up and runs there.
"""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

if __name__ == "__main__":
    root = Path(__file__).resolve().parents[1]
    if not (find_spec("nemo_inference") and find_spec("hydra")) and Path(sys.prefix) != root / ".venv":
        if failed := subprocess.call([root / "scripts" / "setup"]):
            sys.exit(failed)
        python = root / ".venv" / "bin" / "python"
        os.execv(python, [python, __file__, *sys.argv[1:]])

    from nemo_inference.compat.megatron_gpt_eval import main

    main()
