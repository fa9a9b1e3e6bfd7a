import os
from unittest.mock import patch

import pytest
import torch.distributed as dist


@pytest.fixture(scope="module", autouse=True)
def _leave_no_process_group():
    """A `Trainer` starts one in this process, and the other tests expect none."""
    with patch.dict(os.environ):
        yield
    if dist.is_initialized():
        from megatron.core import parallel_state

        parallel_state.destroy_model_parallel()
        dist.destroy_process_group()
