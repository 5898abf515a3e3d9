#!/usr/bin/env bash
# Runs a build's tests that need a GPU.
# usage: run_gpu_tests.sh BUILD PYTHON CORES [PYTEST'S FLAGS]
set -euo pipefail
build=$(realpath "$1") python=$2 cores=$3
flags=("${@:4}")
export NEARLIGHT_REQUIRE_GPU=1 NEARLIGHT_LIBRARY=$build/lib/libnearlight.so OMP_NUM_THREADS=2 OMP_WAIT_POLICY=passive

# Prints a part's output in one piece, when it has ended.
part() {
  local output status=0
  output=$("${@:2}" 2>&1) || status=$?
  printf '\n== %s (ended after %d s) ==\n%s\n' "$1" "$SECONDS" "$output"
  return $status
}

eighths_of_cores() { echo $(((cores * $1 + 7) / 8)); }

# These take from 9 GB to all of the GPU's memory.
export large='FullGpu.*:HugeCopy.*:*FarApart.*'

large_google_tests() {
  local name
  for name in runtime permute linalg; do
    "$build/bin/test_$name" --gtest_brief=1 --gtest_filter="$large-*/cpu" || return
  done
}

# Each program in shards, without its cases for the CPU. ctest would start CUDA anew for each test.
google_tests() {
  local program shards shard
  for program in "$build"/bin/test_*; do
    case $program in
      *_from_c) shards=0 ;;
      */test_convnext | */test_linalg) shards=3 ;;
      *) shards=1 ;;
    esac
    for ((shard = 0; shard < shards; ++shard)); do printf '%s\t%s\t%s\n' $shards $shard "$program"; done
  done | sort -rn | tr '\t\n' '\0' | xargs -0 -n 3 -P "$(eighths_of_cores 2)" bash -c \
    'output=$(GTEST_TOTAL_SHARDS=$0 GTEST_SHARD_INDEX=$1 "$2" --gtest_brief=1 --gtest_filter="-*/cpu:$large" 2>&1) ||
       { echo "$output"; exit 1; }' && echo "They passed."
}

python_tests() { "$python" -m pytest -q "${flags[@]}" "$@"; }
shared=(python_tests -m "gpu and not whole_gpu" --dist loadgroup)

status=0
mapfile -t files < <(grep -rl --include='test_*.py' mark.whole_gpu tests)
part "Python tests that need the whole GPU" python_tests -m whole_gpu "${files[@]}" || status=1
part "C++ tests that need the whole GPU" large_google_tests || status=1

# The command's tests start CUDA in hundreds of processes, which the driver serves one at a time. With two hardware
# queues, a start takes a third as long as with eight. Their workers also need not import the libraries of models.
CUDA_DEVICE_MAX_CONNECTIONS=2 part "The command" "${shared[@]}" -n "$(eighths_of_cores 5)" --ignore tests/python &
parts=($!)
part "The package" "${shared[@]}" -n "$(eighths_of_cores 6)" tests/python &
parts+=($!)
part "C++" google_tests || status=1
for started in "${parts[@]}"; do wait "$started" || status=1; done
exit $status
