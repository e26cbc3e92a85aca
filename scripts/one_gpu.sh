#!/usr/bin/env bash
# Runs a step on one GPU: the one numbered $GPU, or else the first that is visible.
# Usage: one_gpu.sh STEP [FLAGS]
visible=${CUDA_VISIBLE_DEVICES:-0}
export CUDA_VISIBLE_DEVICES=${GPU:-${visible%%,*}}
exec "$(dirname "${BASH_SOURCE[0]}")/launch.sh" --hostfile /dev/null -- "$@"
