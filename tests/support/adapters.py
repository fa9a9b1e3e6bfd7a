"""LoRA adapters with random weights, made and saved by peft."""

import warnings

import torch

from tests.support.models import load_reference


def save_adapter(folder, base, seed=0, **options):
    """Returns the model that peft runs."""
    import peft

    torch.manual_seed(seed)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | options)
        model = peft.get_peft_model(load_reference(base), config).eval()
        model.config.use_cache = False  # transformers' cache needs an attention layer
        with torch.no_grad():
            for name, weight in model.named_parameters():
                if "lora_" in name:
                    weight.normal_(std=0.12)
        model.save_pretrained(folder)
    return model
