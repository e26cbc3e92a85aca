#!/usr/bin/env bash
# Runs a step on all of this node's GPUs, or on $GPUS of them.
# Usage: one_node.sh STEP [FLAGS]
exec "$(dirname "${BASH_SOURCE[0]}")/launch.sh" --hostfile /dev/null --num_gpus "${GPUS:--1}" -- "$@"
