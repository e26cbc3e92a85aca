#!/usr/bin/env bash
# Runs a step on all of this node's visible GPUs, or on the first $GPUS of them.
# Usage: one_node.sh STEP [FLAGS]
count=${GPUS:--1}
if [[ -n ${GPUS:-} && -n ${CUDA_VISIBLE_DEVICES:-} ]]; then # given a count, DeepSpeed would disregard the list
  CUDA_VISIBLE_DEVICES=$(cut -d, -f "1-$GPUS" <<<"$CUDA_VISIBLE_DEVICES")
  count=-1
fi
exec "$(dirname "${BASH_SOURCE[0]}")/launch.sh" --hostfile /dev/null --num_gpus "$count" -- "$@"
