#!/bin/bash
#SBATCH --job-name=train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --mem=0
#SBATCH --time=24:00:00

# sbatch train.sbatch python train.py --steps 1000
#
# Each task waits until its own node's copy is ready, and no update is published there until the
# task ends. This is no prolog, since a prolog that fails drains the node.
#
# One task drives all 8 GPUs and their loaders: set --cpus-per-task to your nodes' cores.
# --mem=0 is all of a node's memory.
set -euo pipefail

# Some versions of Slurm do not pass --cpus-per-task on to srun.
export SRUN_CPUS_PER_TASK=${SLURM_CPUS_PER_TASK:-1}

data=${DATA:-/scratch/data/nemotron}
options=(--wait "${WAIT_SECONDS:-1800}")
# With VERSION set, as `stagein fleet status` shows it, every node must hold that very version.
[[ -z ${VERSION:-} ]] || options+=(--expect "$VERSION")

exec srun --kill-on-bad-exit=1 stagein hold "$data" "${options[@]}" -- "$@"
