# Each target sets up all that it needs in .venv.
PYTHON ?= python3
BIN := .venv/bin
# The install is editable, so only native code and packaging call for another.
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(wildcard */native/* pyapi/anygemm/include/* */*/include/anygemm/group.hpp */*/include/anygemm/cpu_launch.hpp)
NATIVE_SOURCES = $(shell find collective_builder pyapi sycl_backend gpu_common cuda_backend hip_backend host_backend examples tests -name '*.hpp' -o -name '*.cpp' -o -name '*.h')
unexport OPENBLAS_CORETYPE OPENBLAS_L2_SIZE

.PHONY: demo test portability lint format

demo: .venv/with-cuda
	$(BIN)/anygemm devices
	$(BIN)/python examples/quick_start.py
	$(BIN)/anygemm bench --rounds 3

test: .venv/with-test
	$(BIN)/pytest -n auto --maxprocesses 16 -m "not slow"

# Needs ocloc, qemu, a cross compiler, and what ROCM_PATH, ANYGEMM_HIP_HEADERS, ANYGEMM_POCL, ANYGEMM_ARM_PYTHON
# and ANYGEMM_REFERENCES name. .ci/run installs them all.
portability: .venv/with-test
	$(BIN)/pytest -n auto --maxprocesses 8 tests/portability
	$(BIN)/pytest -n auto --maxprocesses 8 -m slow

lint: .venv/with-test .venv/with-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy tools
	$(BIN)/clang-format --dry-run --Werror $(NATIVE_SOURCES)
	$(BIN)/lint-imports --no-cache

format: .venv/with-lint
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(NATIVE_SOURCES)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.PRECIOUS: .venv/with-%
.venv/with-%: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable ".[$*]"
	touch $@
