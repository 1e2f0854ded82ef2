PYTHON ?= python3
BIN := .venv/bin
EXTENSION_SOURCES := setup.py $(wildcard csrc/*.h csrc/*.cpp csrc/cpu/*)
# The tests that reach every C++ kernel.
KERNEL_TESTS := tests/ops tests/test_optim.py tests/nn/test_recurrent.py tests/nn/test_int8.py \
	-k "not triton and not compiles and not shards"

.PHONY: demo test test-exhaustive test-oldest test-install lint bench peers sanitize emulate gpu-report

demo: .venv/built
	$(BIN)/fastlm demo

test: .venv/built
	$(BIN)/pytest -q $(ARGS)

# Real checkpoints, and every launch setting of every Triton kernel on every architecture.
test-exhaustive: .venv/built
	$(BIN)/pytest -q -m exhaustive $(ARGS)

# The compile checks again, with the oldest Triton that fastlm supports.
test-oldest: .venv/built
	$(BIN)/pip install -q --upgrade --no-deps --target build/triton-3.6 'triton==3.6.*'
	PYTHONPATH=build/triton-3.6 $(BIN)/pytest -q tests/kernels -m '' -k compile $(ARGS)

# A wheel from the sdist, with no development package beside it to hold its dependencies back.
test-install:
	rm -rf build/user && $(PYTHON) -m venv build/user
	build/user/bin/pip install -q build
	build/user/bin/python -m build --outdir build/user/dist .
	build/user/bin/pip install -q build/user/dist/*.whl
	cd build/user && bin/fastlm demo --steps 5

lint: .venv/built
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(filter csrc/%,$(EXTENSION_SOURCES))

bench: .venv/built
	$(BIN)/pytest -q benchmarks $(ARGS)

# The inference runtimes that `make bench` compares with when they are installed.
peers: .venv/built
	$(BIN)/pip install -e '.[bench]'

sanitize: .venv/built
	FASTLM_SANITIZE=1 $(BIN)/python setup.py -q build --build-base build/$@ --build-lib build/$@/lib
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 \
	$(BIN)/pytest -q --capture=sys -o pythonpath="build/$@/lib ." $(KERNEL_TESTS) $(ARGS)

# The AVX-512 kernels' logic, on a processor that has only AVX2.
emulate: .venv/built
	FASTLM_EMULATE=1 $(BIN)/python setup.py -q build --build-base build/$@ --build-lib build/$@/lib
	$(BIN)/pytest -q -o pythonpath="build/$@/lib ." $(KERNEL_TESTS) $(ARGS)

# Uses the PyTorch that $(PYTHON) already has, and downloads nothing.
gpu-report:
	$(PYTHON) setup.py -q build_ext --inplace
	$(PYTHON) -m benchmarks.gpu_report $(ARGS)

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -e '.[dev]'
	touch $@

.venv/built: $(EXTENSION_SOURCES) | .venv/installed
	[ -z "$$(find $^ -newer .venv/installed)" ] || $(BIN)/python setup.py -q build_ext --inplace
	touch $@
