PYTHON ?= python3
# The release that the tests run on. For another build, such as a CUDA one of your choice, set TORCH.
TORCH ?= torch==2.13.0
BIN := .venv/bin

.PHONY: bundles demo label test lint gpu-test benchmark gpu-benchmark

demo: .venv/.run
	$(BIN)/capsule-nets demo $(if $(DATA),--data "$(DATA)")

label: .venv/.run
	$(BIN)/capsule-nets label --install

bundles: .venv/.run
	$(BIN)/python examples/generate_bundles.py

test: .venv/.test
	$(BIN)/pytest -q -n 2

gpu-test: .venv/.test
	$(BIN)/python -c "import torch; torch.zeros(1, device='cuda')"
	$(BIN)/pytest -q -n 4

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p build/typed && ln -sfn ../../transforms build/typed/capsule_transforms
	MYPYPATH=build/typed $(BIN)/mypy -p capsule_nets -p capsule_transforms

benchmark: .venv/.run
	$(BIN)/python benchmarks/routing.py --device cpu
	$(BIN)/python benchmarks/networks.py --device cpu --routing kernel definition compiled
	$(BIN)/python benchmarks/memory.py
	$(BIN)/python benchmarks/latency.py

gpu-benchmark: .venv/.run
	$(BIN)/python benchmarks/routing.py --device cuda --compiled
	$(BIN)/python benchmarks/networks.py --device cuda

.venv/.run: setup.cfg
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q --no-compile "$(TORCH)" -e .
	@# Compiling only the modules in use is far quicker than letting pip compile them all.
	PYTHONDONTWRITEBYTECODE= $(BIN)/python -c "import capsule_nets.cli, capsule_nets.workflows.training, capsule_nets.ops.routing.cpu, torch._dynamo"
	touch $@

.venv/.test: .venv/.run
	$(BIN)/pip install -q --no-compile -e ".[test,onnx,mlflow]"
	$(BIN)/capsule-nets label --install
	PYTHONDONTWRITEBYTECODE= $(BIN)/python -c "import monailabel.app, capsule_nets.label.main, torch.distributed.run, pip._internal.cli.main" >/dev/null
	touch $@
