#!/usr/bin/env bash
# What one_gpu.sh, one_node.sh and multi_node.sh share.
# Usage: launch.sh [FLAGS OF THE deepspeed COMMAND] -- STEP [FLAGS]
set -euo pipefail
PATH=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)/.venv/bin:$PATH

launcher=(deepspeed --master_port "${PORT:-29500}")
while [[ $1 != -- ]]; do
  launcher+=("$1")
  shift
done
shift
if (($# == 0)); then
  echo "error: No step is given. Put sft, reward, rlhf or dpo before the flags." >&2
  exit 2
fi

scratch=$(mktemp -d)
trap 'rm -r "$scratch"' EXIT
export TERCET_STATUS_FILE=$scratch/status
"${launcher[@]}" --module tercet "$@" &
job=$!

# DeepSpeed's launchers drop a signal, or kill a rank 30 seconds after it. So it goes past them to the ranks,
# which save and exit. Where the ranks are not on this node, it goes to the command.
pass_on() {
  local inner
  inner=$(pgrep -d, -P "$job" -f deepspeed.launcher.launch) && pkill "-$1" -P "$inner" || kill -TERM "$job"
}
trap 'pass_on TERM' TERM
trap 'pass_on USR1' USR1
trap : INT # Ctrl-C reaches the ranks from the terminal

# A trapped signal interrupts `wait`.
while kill -0 "$job" 2>/dev/null; do wait "$job" || true; done
wait "$job"
# `deepspeed` also exits with 0 when its launcher has been killed.
if [[ -z ${REMOTE_RANKS:-} && $(cat "$TERCET_STATUS_FILE" 2>/dev/null) != 0 ]]; then
  echo "error: The launcher ended before the run did. The same command resumes from the last checkpoint." >&2
  exit 1
fi
