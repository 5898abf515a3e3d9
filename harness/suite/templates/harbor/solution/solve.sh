#!/usr/bin/env bash
# Hands in the task's own tuned solution.
set -euo pipefail
app=${NEARLIGHT_APP:-/app}
mkdir -p "$app"
rm -f "$app/solution.cu" "$app/solution.cpp"
cp "$(dirname "$0")"/solution.* "$app/"
