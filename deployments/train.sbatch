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
# Each task waits until its own node's copy is ready and of the same version as the others, and no
# update is published there until the task ends. This is no prolog, since a prolog that fails
# drains the node.
#
# With SPLIT_FROM=URL, the job first stages into DATA, on each node, that node's share of the shards.
#
# One task drives all 8 GPUs and their loaders: set --cpus-per-task to your nodes' cores.
# --mem=0 is all of a node's memory.
set -euo pipefail

# Some versions of Slurm do not pass --cpus-per-task on to srun.
export SRUN_CPUS_PER_TASK=${SLURM_CPUS_PER_TASK:-1}

data=${DATA:-/scratch/data/nemotron}
options=(--wait "${WAIT_SECONDS:-1800}")
stagein=(stagein)

if [[ -n ${SPLIT_FROM:-} ]]; then
  if [[ -z ${DATA:-} || -n ${VERSION:-} ]]; then
    echo "With SPLIT_FROM, set DATA to a folder for the shares, and unset VERSION." >&2
    exit 2
  fi
  # A node's number is known only on that node, so a shell there fills it in.
  stagein=(sh -c 'exec stagein "$0" --split "$SLURM_NODEID/$SLURM_JOB_NUM_NODES" "$@"')
  srun --kill-on-bad-exit=1 --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 \
    "${stagein[@]}" sync "$SPLIT_FROM" "$data" "${options[@]}" --prune --no-prefect
fi

# With VERSION set, as `stagein fleet status` shows it, every node must hold that very version.
if [[ -n ${VERSION:-} ]]; then
  options+=(--expect "$VERSION")
elif [[ -z ${SPLIT_FROM:-} ]]; then
  # Nodes update at different times, so the one that this script runs on chooses the version.
  tasks='exec srun --kill-on-bad-exit=1 stagein hold "$0" --expect "$STAGEIN_DATA_VERSION" "$@"'
  exec stagein hold "$data" "${options[@]}" -- sh -c "$tasks" "$data" "${options[@]}" -- "$@"
fi

exec srun --kill-on-bad-exit=1 "${stagein[@]}" hold "$data" "${options[@]}" -- "$@"
