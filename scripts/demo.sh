#!/usr/bin/env bash
# Takes a small pretrained model through all three steps. Arguments go to `tercet demo`.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
"$root/scripts/setup.sh"
exec "$root/.venv/bin/tercet" demo "$@"
