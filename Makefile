# ONNX Runtime, which the tests need, has no build for a later Python than that of .python-version.
PYTHON ?= $(or $(shell command -v python$$(cat .python-version)),python3)
# The release that the tests run on. For another build, such as a CUDA one of your choice, set TORCH.
TORCH ?= torch==2.15.0
BIN := .venv/bin

# The gpu- targets that train read the Decathlon's folders in TASKS, and pass OPTIONS on.
DEVICE ?= cuda
TASKS ?= data
RUNS ?= runs/$(DEVICE)
TRAINING = --device $(DEVICE) $(OPTIONS)
MODELS := ucaps_3d ss_3dcapsnet segcaps_3d segcaps_2d unet_3d

.PHONY: bundles demo label test lint benchmark gpu-test gpu-recipes gpu-benchmark gpu-cardiac gpu-paper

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
	$(BIN)/python benchmarks/routing.py --device $(DEVICE) --compiled
	$(BIN)/python benchmarks/networks.py --device $(DEVICE)

gpu-recipes: .venv/.run
	for model in $(MODELS); do \
	  $(BIN)/capsule-nets train "$(TASKS)/Task04_Hippocampus" --model $$model --output $(RUNS)/$$model $(TRAINING) || exit; \
	done
	$(BIN)/capsule-nets train "$(TASKS)/Task04_Hippocampus" --recipe best --output $(RUNS)/best $(TRAINING)
	$(BIN)/torchrun --standalone --nproc-per-node $(if $(filter cpu,$(DEVICE)),2,gpu) --no-python \
	  $(BIN)/capsule-nets train "$(TASKS)/Task02_Heart" --output $(RUNS)/heart $(TRAINING)
	$(BIN)/capsule-nets compare $(addprefix $(RUNS)/,$(MODELS) best) --output $(RUNS)/comparison

gpu-cardiac: .venv/.run
	$(BIN)/capsule-nets cross-validate "$(TASKS)/Task02_Heart" --output $(RUNS)/heart_folds $(TRAINING)

# The chapter's protocol, cut short. Its plateau schedule needs no planned length.
gpu-paper: .venv/.run
	for task in Task04_Hippocampus Task02_Heart; do \
	  $(BIN)/capsule-nets train "$(TASKS)/$$task" --recipe paper --split paper --max_steps $(or $(STEPS),3000) \
	    --output $(RUNS)/paper_$$task $(TRAINING) || exit; \
	done

.venv/.run: setup.cfg .python-version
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
