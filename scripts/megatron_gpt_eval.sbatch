#!/usr/bin/env bash
#SBATCH --job-name=nemo-inference
#SBATCH --output=slurm-%j.out
#SBATCH --error=slurm-%j.log
#
# Generates for a file of prompts, with one task for each rank. `megatron_gpt_eval` must be on the PATH.
# The arguments are its keys. The results go to the .out file. See docs/clusters.md.
#
#     sbatch --nodes=2 --ntasks-per-node=8 --gpus-per-node=8 --cpus-per-task=8 scripts/megatron_gpt_eval.sbatch \
#       gpt_model_file=MODEL trainer.precision=bf16 prompts=null prompts_jsonl=prompts.jsonl
set -euo pipefail
exec srun ${SLURM_CPUS_PER_TASK:+--cpus-per-task="$SLURM_CPUS_PER_TASK"} --kill-on-bad-exit=1 \
  megatron_gpt_eval trainer.devices="${SLURM_NTASKS_PER_NODE:-1}" trainer.num_nodes="$SLURM_JOB_NUM_NODES" "$@"
