#!/usr/bin/env bash
# From the folder that holds recipes/, with rlmath's environment active:
#   sbatch recipes/accelerate/slurm.sh kimi-linear-48b-full out=/on/shared/storage
# Submit the same line again to resume.
#SBATCH --job-name=rlmath
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --requeue
# An hour before the limit, SIGTERM asks the run to finish its step and save it.
#SBATCH --signal=TERM@3600
set -euo pipefail

# The launcher would otherwise kill its workers 30 seconds after the signal.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=3600
export FIRST_NODE PROCESSES
FIRST_NODE=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
PROCESSES=$((SLURM_NNODES * SLURM_GPUS_ON_NODE))

# In single quotes, so that each node reads its own SLURM_NODEID.
srun --kill-on-bad-exit=1 bash -c 'exec accelerate launch --config_file recipes/accelerate/multi-node.yaml \
    --num_machines "$SLURM_NNODES" --num_processes "$PROCESSES" \
    --machine_rank "$SLURM_NODEID" --main_process_ip "$FIRST_NODE" \
    -m rlmath train "$@"' rlmath "$@"
