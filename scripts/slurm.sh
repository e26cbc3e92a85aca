#!/usr/bin/env bash
# Runs a step as a Slurm job with one task per GPU, and requeues it when its time runs out. Submit it from Tercet's folder:
#   sbatch --nodes 2 --ntasks-per-node 8 --gpus-per-node 8 --time 4:00:00 scripts/slurm.sh STEP [FLAGS]
# Ten minutes before the limit, Slurm signals the tasks. They are the ranks themselves, with no launcher between.
#SBATCH --signal=USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail
PATH=$PWD/.venv/bin:$PATH
MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export MASTER_ADDR MASTER_PORT=${PORT:-$((20000 + SLURM_JOB_ID % 10000))}
scratch=$(mktemp -d)
trap 'rm -r "$scratch"' EXIT
export TERCET_STATUS_FILE=$scratch/status

status=0
# shellcheck disable=SC2016 # each task expands these for itself
srun --kill-on-bad-exit bash -c \
  'RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID WORLD_SIZE=$SLURM_NTASKS exec tercet "$@"' - "$@" || status=$?
if [[ $(cat "$TERCET_STATUS_FILE" 2>/dev/null) == $((128 + $(kill -l USR1))) ]]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
