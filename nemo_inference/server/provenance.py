"""The facts about a loaded model that a job stores. Their names and forms must stay as they are."""

import torch

from nemo_inference import __version__
from nemo_inference.checkpoints.checkpoint import Checkpoint
from nemo_inference.checkpoints.fingerprint import model_fingerprint
from nemo_inference.host import processor_name
from nemo_inference.jobs.provenance import Provenance
from nemo_inference.runner.runner import ModelRunner
from nemo_inference.server.service import Service
from nemo_inference.settings import Settings


def provenance(settings: Settings, checkpoint: Checkpoint, runner: ModelRunner, service: Service) -> Provenance:
    kernels = runner.stage.model.kernels
    device = torch.cuda.get_device_name(kernels.device) if kernels.device.type == "cuda" else "a CPU"
    arithmetic = {
        "dtype": str(kernels.dtype).removeprefix("torch."),
        "quantisation": settings.quantize.value,
        "tensor-parallel size": settings.tensor_parallel,
        "kernels": f"{kernels.name} on {device}",
        "longest prompt": service.longest_prompt,
        "version": __version__,
    }
    if checkpoint.vision:  # whose norms, activations and convolution are torch's
        arithmetic["vision tower"] = f"torch {torch.__version__} on {processor_name()}"
    return Provenance(model_fingerprint(checkpoint, settings.chat_template), arithmetic)
