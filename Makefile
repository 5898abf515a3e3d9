# A front for CMake that first installs what is missing. See docs/install.md.
BUILD ?= build
VENV ?= .venv
CMAKE_FLAGS ?=
# A compiler process may take 2 GiB.
JOBS ?= $(shell awk -v n="$$(nproc)" '/^MemTotal/ { m = int($$2 / 2000000); print (m < 1 ? 1 : m < n ? m : n) }' /proc/meminfo)

# The environment's CMake, which exists only where the system's is too old, goes first.
WITH_TOOLS = PATH="$$(realpath -m "$(VENV)")/bin:$$PATH"
SETUP = VENV="$(VENV)" bash tools/setup.sh
CONFIGURE = $(WITH_TOOLS) cmake -S . -B "$(BUILD)" $(if $(wildcard $(BUILD)/CMakeCache.txt),,-G Ninja)
COMPILE = $(WITH_TOOLS) cmake --build "$(BUILD)" --parallel $(JOBS)

.PHONY: build build-tests run test test-cpp test-python lint tidy format clean
.NOTPARALLEL:

build:
	@$(SETUP) build
	@$(CONFIGURE) -DNEARLIGHT_BUILD_TESTS=OFF $(CMAKE_FLAGS)
	@$(COMPILE)

run: build
	"$(BUILD)/bin/nearlight" bench convnext-backward $(ARGS)

test: test-cpp test-python

build-tests:
	@$(SETUP) build gtest
	@$(CONFIGURE) -DNEARLIGHT_BUILD_TESTS=ON $(CMAKE_FLAGS)
	@$(COMPILE)

test-cpp: build-tests
	$(WITH_TOOLS) ctest --test-dir "$(BUILD)" --output-on-failure --no-tests=error

test-python: build-tests
	@$(SETUP) pytest
	NEARLIGHT_LIBRARY="$$(realpath "$(BUILD)")/lib/libnearlight.so" "$(VENV)/bin/python" -m pytest

lint:
	@$(SETUP) pytest lint
	@$(WITH_TOOLS) bash tools/style.sh check
	@$(MAKE) --no-print-directory tidy

# make tidy FILES="src/core tests/core/tensor_test.cpp" checks only those.
tidy:
	@$(SETUP) build gtest pytest lint
	@$(CONFIGURE) -DNEARLIGHT_BUILD_TESTS=ON $(CMAKE_FLAGS)
	$(WITH_TOOLS) python tools/tidy.py --build "$(BUILD)" --jobs $(JOBS) $(FILES)

format:
	@$(SETUP) lint
	@$(WITH_TOOLS) bash tools/style.sh fix

clean:
	@if [ -f "$(BUILD)/CMakeCache.txt" ]; then rm -r "$(BUILD)"; fi
