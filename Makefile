PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= python$(PYTHON_VERSION)
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
CPU_TORCH_INDEX ?= https://download.pytorch.org/whl/cpu
CPU_TORCH_PIN := $(shell sed -n 's/^\(torch==[0-9.]*\)$$/\1+cpu/p' constraints.txt)

.PHONY: demo test lint weights scout-weights stage-actor stage-encoder

demo: .venv/installed
	$(BIN)/python -m harness.closed_loop --agent navwam --tiers ahead turn hidden \
		--episodes 60 --houses 4 --open

# Tests start many interpreters, which would each compile the source if bytecode writing is off.
# With a worker per core, OpenMP's spinning threads would slow training several times over.
test: .venv/installed-test
	$(BIN)/python -m compileall -q agents harness policies reports scenes
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses auto --maxprocesses 8 \
		--dist loadfile --no-loadscope-reorder

lint: .venv/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# SCENES is a house specification (docs/training-scenes.md), or any other value of --scenes.
# EXTRA_FLAGS overrides the flags of every stage, as in EXTRA_FLAGS="--steps 10".
# Each stage resumes or reports that it is finished, and `make -j2` runs two at a time.
SCENES ?= houses
RUNS ?= runs/weights
WEIGHTS ?= policies/weights
ONLINE := $(BIN)/python -m harness.train --online --scenes "$(SCENES)" --houses 200 --extra-houses 140
FROM_SCOUT := --model direct-mini --init navwam-nano-scout --rl-fraction 0
POLICY := --encoder-batch-size 0 --frames-per-step 96

weights: weights-navwam-mini weights-direct-mini weights-nwm-mini

stage-actor: .venv/installed
	$(ONLINE) $(FROM_SCOUT) $(POLICY) --steps 3000 --learning-rate 0.004 \
		--out $(RUNS)/actor $(EXTRA_FLAGS)

stage-encoder: .venv/installed
	$(ONLINE) $(FROM_SCOUT) --encoder-batch-size 64 --batch-size 32 --steps 2200 --seed 1 \
		--out $(RUNS)/encoder $(EXTRA_FLAGS)

weights-navwam-mini weights-direct-mini: weights-%: stage-actor stage-encoder
	$(ONLINE) --model $* --init $(RUNS)/actor --init-encoder $(RUNS)/encoder $(POLICY) --steps 2600 \
		--learning-rate 0.002 --rl-fraction 0.25 --seed 2 --out $(RUNS)/$* $(EXTRA_FLAGS)
	cp $(RUNS)/$*/model.safetensors $(WEIGHTS)/$*.safetensors

weights-nwm-mini: stage-actor stage-encoder
	$(ONLINE) --model nwm-mini --init $(RUNS)/actor --init-encoder $(RUNS)/encoder --envs 48 \
		--frames-per-step 24 --batch-size 192 --steps 3000 --learning-rate 0.005 \
		--out $(RUNS)/nwm-mini $(EXTRA_FLAGS)
	cp $(RUNS)/nwm-mini/model.safetensors $(WEIGHTS)/nwm-mini.safetensors

GENERATE := $(BIN)/python -m harness.generate --sim embedded --image-px 192
PRACTISE := $(BIN)/python -m harness.practise --sim embedded --split wild --senses runs/senses --init none

scout-weights: .venv/installed
	$(GENERATE) --split varied --houses 480 --trajectories 8640 --out data/varied
	$(GENERATE) --split wild --houses 720 --trajectories 7200 --tiers turn hidden \
		--push-rate 0.25 --out data/wild
	$(BIN)/python -m harness.train --model scout-senses --data data/varied --out runs/first-senses
	$(BIN)/python -m harness.train --model scout-senses --init runs/first-senses \
		--data data/wild:0.65 data/varied:0.35 --steps 11000 --learning-rate 0.003 --out runs/senses
	$(PRACTISE) --out runs/scout
	$(BIN)/python -m harness.train --model nwm-nano --data data/varied --out runs/nwm
	cp runs/scout/model.safetensors policies/weights/navwam-nano-scout.safetensors
	cp runs/nwm/model.safetensors policies/weights/nwm-nano.safetensors

# On Linux, PyPI's torch brings gigabytes of CUDA. Without a GPU, look for a CPU build first:
# wherever pip already looks, then in PyTorch's own index.
.venv/installed: pyproject.toml constraints.txt .python-version
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 14))' 2>/dev/null || { \
		echo "error: $(PYTHON) is missing or older than 3.14. Install it with one of these:"; \
		echo "  uv python install $(PYTHON_VERSION)"; \
		echo "  pyenv install $(PYTHON_VERSION)"; \
		echo "  conda create -n navwam -c conda-forge python=$(PYTHON_VERSION) && conda activate navwam"; \
		echo "Or name an interpreter: make PYTHON=/path/to/python"; exit 1; } >&2
	@[ "$$($(BIN)/python -V 2>&1)" = "$$($(PYTHON) -V)" ] || $(PYTHON) -m venv --clear .venv
	@echo "Installing into .venv. The first time takes a few minutes."
	@if [ "$$(uname)" = Linux ] && ! nvidia-smi >/dev/null 2>&1; then \
		$(PIP) --no-deps -c constraints.txt "$(CPU_TORCH_PIN)" 2>/dev/null \
		|| $(PIP) --no-deps -c constraints.txt --retries 1 --index-url $(CPU_TORCH_INDEX) torch \
		|| echo "No CPU build of torch was found, so the default one will be installed."; \
	fi
	$(PIP) -c constraints.txt -e .
	touch $@

.venv/installed-%: .venv/installed
	$(PIP) -c constraints.txt -e ".[$*]"
	touch $@
