"""A script as NeMo's users wrote them, but for its imports. Each rank saves what it got, and then they serve."""

import json
import sys
from pathlib import Path

import torch
from pytorch_lightning import Trainer
from torch.utils.data import DataLoader

from nemo_inference.compat import CustomProgressBar, MegatronGPTModel, MegatronServer, NLPDDPStrategy, generate

archive, folder, *prompts = sys.argv[1:]
trainer = Trainer(
    strategy=NLPDDPStrategy(), devices=2, accelerator="cpu", precision=32, logger=False, callbacks=[CustomProgressBar()]
)
config = MegatronGPTModel.restore_from(archive, trainer=trainer, return_config=True)
config.tensor_model_parallel_size = 2
first = MegatronGPTModel.restore_from(archive, trainer=trainer)
model = MegatronGPTModel.restore_from(archive, override_config_path=config, trainer=trainer)
model.freeze()

length = {"max_length": 6, "min_length": 0}
got = {"method": first.generate(prompts, length, {"add_BOS": False})}
try:
    model.generate([[999]], length)
except ValueError as error:
    got["error"] = str(error)
model.set_inference_config({"compute_logprob": True})
got["scores"] = trainer.predict(model, DataLoader(prompts, batch_size=2))
if trainer.global_rank == 0:
    got["function"] = generate(model, prompts, tokens_to_generate=6, greedy=True, compute_logprob=True)
else:
    got["function"] = generate(model)
Path(folder, f"{trainer.global_rank}.json").write_text(json.dumps(got, default=torch.Tensor.tolist))

from megatron.core import parallel_state  # noqa: E402 (at the top, the ranks would import it in turn)

if parallel_state.is_pipeline_first_stage() and parallel_state.get_tensor_model_parallel_rank() == 0:
    MegatronServer(model.cuda()).run("127.0.0.1", port=0)
while True:
    choice = torch.ones(1, dtype=torch.long)
    torch.distributed.broadcast(choice, 0)
    if choice[0].item() == 0:
        generate(model.cuda())
