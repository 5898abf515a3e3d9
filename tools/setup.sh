#!/usr/bin/env bash
# Installs what is missing for the named purposes (build, binding, gtest, pytest, torch, lint, wheel), and says so first.
set -euo pipefail
tools=$(dirname "$0")
venv=${VENV:-.venv}

say() { printf 'nearlight: %s\n' "$*" >&2; }
is_installed() { [[ $(dpkg-query -W -f '${db:Status-Status}\n' "$1" 2>/dev/null) == installed* ]]; }
is_offered() { [[ $(LC_ALL=C apt-cache policy "$1" 2>/dev/null) == *Candidate:\ [0-9]* ]]; }

# Takes PACKAGE, or PACKAGE:COMMAND where any such command on PATH will do. What cannot be installed is left
# to CMake, which downloads a library into the build folder or names what it lacks.
install_packages() {
  command -v apt-get >/dev/null || return 0
  local wanted missing=() offered=() root=()
  for wanted in "$@"; do
    if [[ $wanted == *:* ]] && command -v "${wanted#*:}" >/dev/null; then continue; fi
    is_installed "${wanted%:*}" || missing+=("${wanted%:*}")
  done
  ((${#missing[@]})) || return 0
  say "these packages are missing, and will be installed with apt-get: ${missing[*]}"
  ((EUID == 0)) || root=(sudo)
  if ((EUID != 0)) && ! { command -v sudo >/dev/null && sudo true; }; then
    say "that takes root or sudo; going on without them"
    return 0
  fi
  "${root[@]}" apt-get update -qq || say "apt-get update failed; trying the lists that are there"
  for wanted in "${missing[@]}"; do
    if is_offered "$wanted"; then offered+=("$wanted"); else say "this distribution has no $wanted"; fi
  done
  ((${#offered[@]})) || return 0
  "${root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends "${offered[@]}"
}

make_venv() {
  "$venv/bin/python" -c 'import pip' 2>/dev/null && return
  python3 -c 'import ensurepip' 2>/dev/null || install_packages python3 python3-venv
  say "making a Python environment in $venv"
  # With the system's packages in sight, a PyTorch that is already there is used.
  python3 -m venv --system-site-packages "$venv"
}

install_requirements() {
  local file=$tools/requirements-$1.txt pip=("$venv/bin/python" -m pip --disable-pip-version-check install -q)
  make_venv
  "${pip[@]}" --no-index -r "$file" "${@:2}" 2>/dev/null && return
  say "installing into $venv: $(grep -v '^#' "$file" | xargs)"
  "${pip[@]}" -r "$file" "${@:2}"
}

has_new_cmake() {
  local version
  version=$(PATH="$venv/bin:$PATH" cmake --version 2>/dev/null | awk 'NR == 1 { print $3 }') || return 1
  printf '3.24\n%s\n' "$version" | sort --version-sort --check=quiet
}

has_torch() {
  "$venv/bin/python" -c 'from importlib.metadata import version
assert tuple(map(int, version("torch").split(".")[:2])) >= (2, 4)' 2>/dev/null
}

# Keeps pip from replacing PyTorch to suit the newest torchvision.
torch_pin() { "$venv/bin/python" -c 'from importlib.metadata import version; print("torch==" + version("torch"))'; }

for purpose in "$@"; do
  case $purpose in
    build)
      install_packages g++:g++ cmake:cmake ninja-build:ninja git:git ca-certificates libopenblas-dev \
        libfmt-dev libcli11-dev nlohmann-json3-dev libtomlplusplus-dev libdlpack-dev libssl-dev
      has_new_cmake || install_requirements cmake
      ;;
    binding | wheel)
      install_packages python3-dev
      install_requirements "$purpose"
      ;;
    gtest) install_packages libgtest-dev libgmock-dev ;;
    pytest)
      install_packages chromium:chromium
      install_requirements pytest --no-compile  # most of it is never imported
      ;&
    torch)
      install_packages python3-dev
      has_torch || install_requirements torch
      install_requirements models "$(torch_pin)" --no-compile
      install_requirements blocks --no-deps
      ;;
    lint) install_requirements lint ;;
    *)
      say "unknown purpose '$purpose'; expected build, binding, gtest, pytest, torch, lint or wheel"
      exit 2
      ;;
  esac
done
