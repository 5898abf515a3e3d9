# A front for CMake that first installs what is missing. See docs/install.md.
BUILD ?= build
VENV ?= .venv
CMAKE_FLAGS ?=
# A compiler process may take 2 GiB.
JOBS ?= $(shell awk -v n="$$(nproc)" '/^MemTotal/ { m = int($$2 / 2000000); print (m < 1 ? 1 : m < n ? m : n) }' /proc/meminfo)
GPU_JOBS ?= 6

# The environment's CMake, which exists only where the system's is too old, goes first.
WITH_TOOLS = PATH="$$(realpath -m "$(VENV)")/bin:$$PATH"
SETUP = VENV="$(VENV)" bash tools/setup.sh
IS_CONFIGURED = $(wildcard $(BUILD)/CMakeCache.txt)
CMAKE = $(WITH_TOOLS) cmake -S . -B "$(BUILD)" $(if $(IS_CONFIGURED),,-G Ninja)
CONFIGURE = $(CMAKE) -DNEARLIGHT_MAIN_JOB_ONLY=OFF
WITH_MODULE = -DNEARLIGHT_PYTHON_MODULE=ON -DPython_EXECUTABLE="$$(realpath -m "$(VENV)")/bin/python"
COMPILE = $(WITH_TOOLS) cmake --build "$(BUILD)" --parallel $(JOBS)
# Tests run side by side, so their idle threads must not spin.
SHARING = OMP_WAIT_POLICY=passive
CTEST = $(SHARING) $(WITH_TOOLS) ctest --test-dir "$(BUILD)" --parallel $(JOBS) --output-on-failure --no-tests=error
PYTEST = $(SHARING) NEARLIGHT_LIBRARY="$$(realpath "$(BUILD)")/lib/libnearlight.so" "$(VENV)/bin/python" -m pytest
WITH_TORCH = NEARLIGHT_PYTHON="$$(realpath -m "$(VENV)")/bin/python"
FOR_THIS_GPU = -DNEARLIGHT_CUDA=ON -DNEARLIGHT_CUDA_ARCHITECTURES=native -DNEARLIGHT_TASKS=all

.PHONY: build build-python build-tests build-for-gpu wheel run test test-cpp test-python audit gpu-check records suite oldest-cuda lint tidy format clean
.NOTPARALLEL:

build:
	@$(SETUP) build
	@$(CONFIGURE) -DNEARLIGHT_BUILD_TESTS=OFF $(CMAKE_FLAGS)
	@$(COMPILE)

build-python:
	@$(SETUP) build binding
	@$(CONFIGURE) $(if $(IS_CONFIGURED),,-DNEARLIGHT_BUILD_TESTS=OFF) $(WITH_MODULE) $(CMAKE_FLAGS)
	@$(COMPILE)

# The libraries that auditwheel adds go where an exported task takes them along.
wheel:
	@$(SETUP) build wheel
	@rm -rf build-wheel/plain
	"$(VENV)/bin/python" -m pip wheel . --no-deps --wheel-dir build-wheel/plain
	$(WITH_TOOLS) auditwheel repair --lib-sdir /lib/nearlight/bundled --wheel-dir dist build-wheel/plain/*.whl

# A folder that already builds everything stays so.
run:
	@$(SETUP) build
	@$(CMAKE) $(if $(IS_CONFIGURED),,-DNEARLIGHT_MAIN_JOB_ONLY=ON -DNEARLIGHT_BUILD_TESTS=OFF) $(CMAKE_FLAGS)
	@$(COMPILE)
	"$(BUILD)/bin/nearlight" bench convnext-backward $(ARGS)

test: test-cpp test-python

build-tests:
	@$(SETUP) build gtest
	@$(CONFIGURE) -DNEARLIGHT_BUILD_TESTS=ON $(CMAKE_FLAGS)
	@$(COMPILE) --target nearlight_tests

test-cpp: build-tests
	$(CTEST)

test-python: build-tests build-python
	@$(SETUP) pytest
	$(PYTEST) -n $(JOBS) --dist loadfile -m "not whole_gpu and not audit"
	$(PYTEST) -m whole_gpu $$(grep -rl --include='test_*.py' mark.whole_gpu tests)

audit: build-python
	@$(SETUP) pytest
	$(PYTEST) -n $(JOBS) -m audit tests/suite

gpu-check records suite: BUILD = build-gpu

gpu-check:
	@$(SETUP) build binding gtest pytest
	@$(CONFIGURE) -DNEARLIGHT_BUILD_TESTS=ON $(WITH_MODULE) $(FOR_THIS_GPU) $(CMAKE_FLAGS)
	@$(COMPILE)
	"$(BUILD)/bin/nearlight" bench convnext-backward --device cuda --no-peers
	bash tools/run_gpu_tests.sh "$(BUILD)" "$(VENV)/bin/python" $(JOBS)

build-for-gpu:
	@$(SETUP) build torch
	@$(CONFIGURE) $(if $(IS_CONFIGURED),,-DNEARLIGHT_BUILD_TESTS=OFF) $(FOR_THIS_GPU) $(CMAKE_FLAGS)
	@$(COMPILE)

records: build-for-gpu
	$(WITH_TORCH) python3 tools/refresh_records.py --command "$(BUILD)/bin/nearlight" --jobs $(GPU_JOBS) $(TASKS)
	python3 tools/performance_tables.py

suite: build-for-gpu
	$(WITH_TORCH) "$(BUILD)/bin/nearlight" bench all --device cuda --prepare --jobs $(JOBS)
	$(WITH_TORCH) "$(BUILD)/bin/nearlight" bench all --device cuda --jobs $(GPU_JOBS) \
	  -o "$(BUILD)/suite.jsonl" --resume --record "$(BUILD)/suite-records/" $(ARGS)

oldest-cuda:
	@$(SETUP) build
	$(WITH_TOOLS) bash tools/check_oldest_cuda.sh build-oldest-cuda $(JOBS)

lint:
	@$(SETUP) pytest lint
	@$(WITH_TOOLS) bash tools/style.sh check
	@$(MAKE) --no-print-directory tidy

# make tidy FILES="src/core tests/core/tensor_test.cpp" checks only those.
tidy:
	@$(SETUP) build binding gtest pytest lint
	@$(CONFIGURE) -DNEARLIGHT_BUILD_TESTS=ON $(WITH_MODULE) $(CMAKE_FLAGS)
	$(WITH_TOOLS) python tools/tidy.py --build "$(BUILD)" --jobs $(JOBS) $(FILES)

format:
	@$(SETUP) lint
	@$(WITH_TOOLS) bash tools/style.sh fix

clean:
	@if [ -f "$(BUILD)/CMakeCache.txt" ]; then rm -r "$(BUILD)"; fi
