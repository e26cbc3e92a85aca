#!/usr/bin/env bash
# Runs a step on the nodes of a hostfile, whose lines are `NAME slots=GPUS`. The nodes must share this folder's disk.
# Usage: multi_node.sh HOSTFILE STEP [FLAGS]
# By default it reaches the nodes through ssh and pdsh. With NODE_RANK set, run it on every node, counting from 0.
set -euo pipefail
hostfile=${1:-}
if [[ ! -f $hostfile ]]; then
  echo "error: There is no hostfile '$hostfile'. Usage: multi_node.sh HOSTFILE STEP [FLAGS]" >&2
  exit 2
fi
shift
first_node=$(awk 'NF && $1 !~ /^#/ { print $1; exit }' "$hostfile")
options=(--hostfile "$hostfile" --master_addr "${MASTER_ADDR:-$first_node}")
if [[ -n ${NODE_RANK:-} ]]; then
  options+=(--no_ssh --node_rank "$NODE_RANK")
else
  export REMOTE_RANKS=1
fi
exec "$(dirname "${BASH_SOURCE[0]}")/launch.sh" "${options[@]}" -- "$@"
