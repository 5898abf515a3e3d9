#!/usr/bin/env bash
# Builds everything but the tests with the oldest CUDA toolkit that Nearlight supports, from conda-forge.
# usage: check_oldest_cuda.sh FOLDER JOBS
set -euo pipefail
folder=$(realpath -m "$1")
kit=$folder/toolkit
target=$kit/targets/$(uname -m)-linux
platform=$([[ $(uname -m) == x86_64 ]] && echo linux-64 || echo linux-aarch64)

if [[ ! -e $target/nvvm ]]; then
  command -v micromamba >/dev/null || { echo "nearlight: fetching CUDA 12.0 takes micromamba" >&2; exit 2; }
  fetch() {
    micromamba create --yes --no-deps --log-level error --override-channels --channel conda-forge --prefix "$@"
  }
  # The libraries are loaded at run time, so their headers are enough. conda-forge has these two from 12.1 on.
  fetch "$folder/headers" libcusolver-dev=11.4.5 libcusparse-dev=12.1.0
  fetch "$kit" cuda-nvcc-{tools,impl}=12.0 libcublas-dev=12.0 \
    cuda-{nvcc-dev,cudart,cudart-dev,cudart-static,cccl}_"$platform"=12.0
  cp -r "$folder"/headers/targets/*/include "$target"
  ln -s ../../nvvm "$target/nvvm"
fi

# One GPU and no optimisation of the host's code: what old releases get wrong is in the compiler's front end.
tools=$(dirname "$(realpath "$0")")
cmake -S "$tools/.." -B "$folder/build" -G Ninja -DNEARLIGHT_CUDA=ON -DNEARLIGHT_BUILD_TESTS=OFF -DNEARLIGHT_LINK_FMT=ON \
  -DCMAKE_BUILD_TYPE=None -DCMAKE_CUDA_COMPILER="$kit/bin/nvcc" -DNEARLIGHT_CUDA_ARCHITECTURES=90-real \
  -DCMAKE_CUDA_COMPILER_LAUNCHER="python3;$tools/checked_nvcc.py"
cmake --build "$folder/build" --parallel "$2" --target all nearlight_small_task_kernels -- -k 0
