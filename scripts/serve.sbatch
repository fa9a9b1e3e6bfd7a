#!/usr/bin/env bash
#SBATCH --job-name=nemo-inference
#
# Serves a model, with one task for each rank. `nemo-inference` must be on the PATH. See docs/clusters.md.
#
#     sbatch --nodes=2 --ntasks-per-node=8 --gpus-per-node=8 --cpus-per-task=8 scripts/serve.sbatch MODEL --host 0.0.0.0
#
# Unless the options say otherwise, a node's tasks share each layer, and each node is a stage.
set -euo pipefail
export NEMO_INFERENCE_TENSOR_PARALLEL=${NEMO_INFERENCE_TENSOR_PARALLEL:-${SLURM_NTASKS_PER_NODE:-1}}
export NEMO_INFERENCE_PIPELINE_PARALLEL=${NEMO_INFERENCE_PIPELINE_PARALLEL:-$SLURM_JOB_NUM_NODES}
echo "The HTTP port will be on $SLURMD_NODENAME"
# When one rank dies, the others tell their callers and leave. --wait ends any that cannot. But with several replicas
# only the dead rank's own must leave, so srun then waits without limit, and outlives a node.
survival=(--wait=20)
replicas=${NEMO_INFERENCE_DATA_PARALLEL:-1} ends=${NEMO_INFERENCE_EXIT_ON_REPLICA_LOSS:-0}
[[ " $* " =~ \ (--data-parallel|--data-parallel-size|-dp)[\ =]([0-9]+) ]] && replicas=${BASH_REMATCH[2]}
[[ " $* " == *" --exit-on-replica-loss "* ]] && ends=1
[[ $replicas == 1 || ${ends,,} =~ ^(1|t|true|y|yes|on)$ ]] || survival=(--wait=0 --no-kill)
exec srun ${SLURM_CPUS_PER_TASK:+--cpus-per-task="$SLURM_CPUS_PER_TASK"} --kill-on-bad-exit=0 "${survival[@]}" \
  nemo-inference serve "$@"
