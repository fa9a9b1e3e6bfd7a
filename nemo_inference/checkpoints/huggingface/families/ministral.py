"""Ministral 8B: Mistral with a window in some layers."""

from nemo_inference.checkpoints.huggingface.families import mistral
from nemo_inference.checkpoints.huggingface.family import Family

FAMILY = Family(mistral.describe)
