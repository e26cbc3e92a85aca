#!/usr/bin/env bash
# Runs a step on one GPU: the first, or the one numbered $GPU.
# Usage: one_gpu.sh STEP [FLAGS]
exec "$(dirname "${BASH_SOURCE[0]}")/launch.sh" --hostfile /dev/null --include "localhost:${GPU:-0}" -- "$@"
