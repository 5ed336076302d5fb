PYTHON ?= python3
VENV ?= .venv
CUDA_VENV ?= .venv-cuda
BIN := $(VENV)/bin
INSTALLED := $(VENV)/installed
# What a machine with PyTorch, Transformers and PEFT still lacks for `gpu-check`.
GPU_WHEELS := annotated-types bitsandbytes orjson pydantic pydantic-core typing-extensions typing-inspection
GPU_PYTHON_VERSION ?= 3.12
# The tests start hundreds of processes, which must not each compile every module again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow lint test-oldest gpu-check gpu-ready gpu-wheels gpu-simulated stand-in

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

demo: $(INSTALLED)
	$(BIN)/python examples/demo.py out/demo

# These tests start more ranks than most machines have GPUs.
test test-slow test-oldest: export CUDA_VISIBLE_DEVICES :=
test: $(INSTALLED)
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder -m "not slow" $(PYTEST_ARGS)

test-slow: $(INSTALLED)
	$(BIN)/pytest --numprocesses 2 -m slow $(PYTEST_ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-oldest:
	$(PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/pip install --quiet torch==2.11.0 transformers==5.17.0 --editable ".[dev]"
	.venv-oldest/bin/pytest --numprocesses 2 --dist loadfile $(PYTEST_ARGS)

# The parts of gpu-check, the most telling first. Each is a target of its own, and is ended after 8 minutes.
GPU_PARTS := training memory kernels speed long-context
GPU_PYTHON := PYTHONPATH=$(CURDIR)/src:$(CURDIR)/build/gpu-site HF_HUB_OFFLINE=1 timeout 475 $(PYTHON)
GPU_PYTEST := $(GPU_PYTHON) -m pytest -q -m "gpu and not hub" --numprocesses 6 --dist loadfile
# The other test files import oracles that a GPU machine may lack.
GPU_TESTS := $(shell grep -rlE --include='test_*.py' 'mark\.gpu\b' tests | sort)
KERNEL_TESTS := $(filter tests/kernels/% tests/quant/% tests/gpu/test_compiling.py,$(GPU_TESTS))

# Needs no network and no installation: it uses the machine's own PyTorch, and the wheels of `gpu-wheels` in .whl.
gpu-check: gpu-ready
	$(MAKE) --keep-going --jobs 1 --assume-old gpu-ready $(GPU_PARTS:%=gpu-check-%)

gpu-ready:
	$(PYTHON) -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'gpu-check: PyTorch sees no GPU')"
	test ! -d .whl || $(PYTHON) -m pip install --quiet --no-index --no-deps --upgrade --target build/gpu-site .whl/*.whl

gpu-check-training: gpu-ready
	$(GPU_PYTEST) $(filter-out $(KERNEL_TESTS),$(GPU_TESTS))

gpu-check-memory: gpu-ready
	$(GPU_PYTHON) -m benchmarks.gpu_memory 70b-nf4 gpt-oss-20b 30b-experts latent-attention short-examples

gpu-check-kernels: gpu-ready
	$(GPU_PYTEST) $(KERNEL_TESTS)

gpu-check-speed: gpu-ready
	$(GPU_PYTHON) -m benchmarks.gpu

gpu-check-long-context: gpu-ready
	$(GPU_PYTHON) -m benchmarks.gpu_memory 8b-131k

$(CUDA_VENV)/installed: tests/support/stand_in/requirements.txt
	$(PYTHON) -m venv $(CUDA_VENV)
	$(CUDA_VENV)/bin/pip install --quiet uv
	$(CUDA_VENV)/bin/uv pip install --quiet --no-cache --python $(CUDA_VENV)/bin/python --requirement $<
	$(CUDA_VENV)/bin/uv pip install --quiet --python $(CUDA_VENV)/bin/python --no-deps --constraint constraints.txt \
		auto-round compressed-tensors loguru
	touch $@

# PyTorch's CUDA build on a stand-in for the driver: see docs/gpu-checks.md.
STAND_IN := env -u CUDA_VISIBLE_DEVICES $(CUDA_VENV)/bin/python -m tests.support.stand_in
SIMULATED_PYTEST := python -m pytest -q --numprocesses 2 --dist loadfile $(PYTEST_ARGS)

gpu-simulated: stand-in
	$(MAKE) --assume-old stand-in gpu-simulated-one-gpu
	$(MAKE) --assume-old stand-in gpu-simulated-two-gpus
	$(MAKE) --assume-old stand-in --jobs 2 --output-sync gpu-simulated-memory $(addprefix gpu-simulated-sm,75 80 90)

stand-in: $(CUDA_VENV)/installed
	$(STAND_IN) python -c "import torch; assert torch.cuda.is_available()"

gpu-simulated-one-gpu: stand-in
	$(STAND_IN) --values $(SIMULATED_PYTEST) -m "gpu and not two_gpus" $(GPU_TESTS)

gpu-simulated-two-gpus: stand-in
	$(STAND_IN) --values --gpus 2 $(SIMULATED_PYTEST) -m "gpu and two_gpus" $(GPU_TESTS)

gpu-simulated-sm%: stand-in
	$(STAND_IN) --arch $* python -m pytest -q tests/gpu/test_compiling.py

gpu-simulated-memory: stand-in
	$(STAND_IN) python -m benchmarks.gpu_memory

gpu-wheels:
	$(PYTHON) -m pip download --quiet --no-deps --only-binary :all: --constraint constraints.txt --dest .whl \
		--python-version $(GPU_PYTHON_VERSION) $(foreach glibc,17 24 28,--platform manylinux_2_$(glibc)_x86_64) $(GPU_WHEELS)
