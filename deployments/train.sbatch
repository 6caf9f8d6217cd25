#!/bin/bash
#SBATCH --job-name=train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --time=24:00:00

# sbatch train.sbatch python train.py --steps 1000
#
# Each task waits until its own node's copy is ready, and no update is published there until the
# task ends. This is no prolog, since a prolog that fails drains the node.
set -euo pipefail

data=${DATA:-/scratch/data/nemotron}
options=(--wait "${WAIT_SECONDS:-1800}")
# With VERSION set, as `stagein fleet status` shows it, every node must hold that very version.
[[ -z ${VERSION:-} ]] || options+=(--expect "$VERSION")

exec srun --kill-on-bad-exit=1 stagein hold "$data" "${options[@]}" -- "$@"
