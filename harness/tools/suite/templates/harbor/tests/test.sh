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

judge=/opt/nearlight
if [[ -d $here/../environment/nearlight ]]; then judge=$here/../environment/nearlight; fi

# Only solve.sh leaves a module named after the device. The solution.so of an earlier build is not the answer.
names=(solution.cuda.so solution.{cu,cpp,c,py,json})
if [[ $device == cpu ]]; then names=(solution.cpu.so solution.{cpp,c,py,json,cu}); fi
solution=
for name in "${names[@]}"; do
  if [[ -z $solution && -f $app/$name ]] && ! cmp -s "$app/$name" "$here/starter/$name"; then solution=$app/$name; fi
done
if [[ -z $solution ]]; then
  echo "$app holds no solution.cu, solution.cpp or solution.py, other than the starter" >&2
  exit 0
fi

# The tuned solution calls Nearlight's operations, which solve.sh alone has. They count only if every byte is right.
if (cd "$app/nearlight-operations" && sha256sum --status --check "$here/operations.sha256") 2>/dev/null; then
  scratch=$(mktemp -d) || exit 1
  trap 'rm -rf "$scratch"' EXIT
  cp -R "$judge/." "$scratch"
  while read -r _ file; do install -D "$app/nearlight-operations/$file" "$scratch/$file"; done <"$here/operations.sha256"
  judge=$scratch
fi

timeout @SECONDS@ "$judge/bin/nearlight" eval "$here/task" --solution "$solution" --device "$device" \
  --json "$logs/evaluation.json" && reward=$(python3 -I "$here/reward.py" "$logs/evaluation.json") || reward=0
write_reward "$reward"
