PYTHON ?= python3
BIN := .venv/bin
OLD_VLLM := .venv/vllm-0.23
MOONCAKE := mooncake-transfer-engine-non-cuda==0.3.13.post1
TEST_TOOLS := hypothesis pytest pytest-timeout
DEV_TOOLS := $(TEST_TOOLS) matplotlib mypy pybind11 ruff setuptools vllm-router==0.1.17

.PHONY: setup demo lint test-quick test test-full libraries

setup: libraries .venv/.built .venv/.old-vllm .venv/.acl .venv/.ascend

demo: setup
	$(BIN)/ascend-kv demo

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test-quick: setup
	$(BIN)/pytest -q tests/unit -m "not full and not npu"

test: lint
	$(BIN)/pytest -q -m "not full and not npu" --durations=10
	$(OLD_VLLM)/bin/python -m pytest -q -m "both_vllms and not full and not npu"
	$(BIN)/pytest -q --emulated -m "not full and not npu"
	$(OLD_VLLM)/bin/python -m pytest -q --emulated -m "both_vllms and not full and not npu"

test-full: lint
	$(BIN)/pytest -q -m "not npu"
	$(OLD_VLLM)/bin/python -m pytest -q -m "both_vllms and not npu"

libraries:
	@sh scripts/system_libraries.sh

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv

.venv/.vllm: Makefile pyproject.toml scripts/install_vllm.py | $(BIN)/uv
	$(BIN)/python scripts/install_vllm.py .venv 0.35.0 $(MOONCAKE) $(DEV_TOOLS) --editable .
	@touch $@

.venv/.old-vllm: .venv/.vllm
	$(BIN)/python scripts/install_vllm.py $(OLD_VLLM) 0.23.0 transformers==5.5.4 $(MOONCAKE) $(TEST_TOOLS) --editable .
	@touch $@

.venv/.built: .venv/.old-vllm setup.py $(wildcard csrc/*)
	ASCEND_KV_WERROR=1 $(BIN)/python setup.py --quiet build_ext --inplace --force
	@touch $@

.venv/.acl: scripts/fetch_acl_headers.py | $(BIN)/uv
	$(BIN)/python scripts/fetch_acl_headers.py .venv/acl
	@touch $@

.venv/.ascend: scripts/install_vllm_ascend.py | $(BIN)/uv
	$(BIN)/python scripts/install_vllm_ascend.py .venv/ascend-0.35 0.35.0rc1
	$(BIN)/python scripts/install_vllm_ascend.py .venv/ascend-0.23 0.23.0
	@touch $@
