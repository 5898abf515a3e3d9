#!/usr/bin/env bash
# Judges the solution in /app, and writes its reward to /logs/verifier. Outside a container, name other folders in
# NEARLIGHT_APP and NEARLIGHT_LOGS.
set -uo pipefail
here=$(cd "$(dirname "$0")" && pwd)
app=${NEARLIGHT_APP:-/app}
logs=${NEARLIGHT_LOGS:-/logs/verifier}
device=${NEARLIGHT_DEVICE:-$(nvidia-smi -L >/dev/null 2>&1 && echo cuda || echo cpu)}

write_reward() {
  echo "$1" >"$logs/reward.txt" && echo "{\"reward\": $1}" >"$logs/reward.json"
}

# Whatever goes wrong from here on earns nothing.
mkdir -p "$logs" && write_reward 0 || exit 1
rm -f "$logs/evaluation.json"

program=nearlight
for candidate in /opt/nearlight/bin/nearlight "$here/../environment/nearlight/bin/nearlight"; do
  if [[ -x $candidate ]]; then program=$candidate; fi
done

solution=
for name in "solution.${device%%:*}.so" solution.so solution.cu solution.cpp solution.c solution.py; do
  if [[ $name == *.cu && $device == cpu && -f $app/solution.cpp ]]; then continue; fi
  if [[ -z $solution && -f $app/$name ]]; then solution=$app/$name; fi
done
if [[ -z $solution ]]; then
  echo "$app holds no solution.cu or solution.cpp" >&2
  exit 0
fi

"$program" eval "$here/task" --solution "$solution" --device "$device" --json "$logs/evaluation.json" || exit 0

# On a CPU only the small cases run. Where none of them is timed, a right answer earns 1.
reward=$(python3 -I - "$logs/evaluation.json" <<'PYTHON'
import json, sys

with open(sys.argv[1], encoding="utf-8") as file:
    summary = json.load(file)["summary"]
score = summary["mean_sol_score"]
if score is None:
    score = 0 if summary["timed"] else 1
print(min(max(score, 0), 1))
PYTHON
) && write_reward "$reward"
