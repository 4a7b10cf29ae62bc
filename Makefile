PYTHON ?= python3
BIN := .venv/bin
OLD_VLLM := .venv/vllm-0.23
MOONCAKE := mooncake-transfer-engine-non-cuda==0.3.13.post1
# vllm-ascend's containers have this release. It is in no environment: one run of the tests puts it first on the path.
# Its build for a CPU exists only for x86-64.
OLD_MOONCAKE := mooncake-transfer-engine-non-cuda==0.3.11.post1
HAS_OLD_MOONCAKE := $(filter x86_64,$(shell uname -m))
OLD_MOONCAKE_FOLDER := .venv/mooncake-0.3.11
MOONCAKE_TESTS := -k "mooncake or test_pool or stored_format" \
	tests/unit/store/pool/test_mooncake.py $(wildcard tests/integration/cli/test_pool*.py) tests/integration/transport \
	tests/integration/connectors/store/test_pool.py tests/integration/connectors/store/test_stored_format.py
TEST_TOOLS := hypothesis pytest pytest-timeout
DEV_TOOLS := $(TEST_TOOLS) import-linter matplotlib mypy ruff vllm-router==0.1.17

.PHONY: setup demo lint test-quick test test-full libraries

# Runs the tests that the markers $(1) select. A process has one vLLM, and has the emulated NPU or has not.
define run_tests
	$(BIN)/pytest -q -m "$(1)" --durations=10
	$(BIN)/pytest -q -m "$(1)" --emulated
	$(OLD_VLLM)/bin/python -m pytest -q -m "both_vllms and $(1)"
	$(OLD_VLLM)/bin/python -m pytest -q -m "both_vllms and $(1)" --emulated
	$(if $(HAS_OLD_MOONCAKE),PYTHONPATH=$(abspath $(OLD_MOONCAKE_FOLDER)) $(BIN)/pytest -q -m "$(1)" $(MOONCAKE_TESTS))
endef

setup: libraries .venv/.built .venv/.tools .venv/.old-vllm .venv/.acl .venv/.ascend \
	$(if $(HAS_OLD_MOONCAKE),.venv/.old-mooncake)

# What checks monitoring/ and kubernetes/. The validator has Kubernetes's schemas in its wheel.
setup: .venv/.checkers
.venv/.checkers: Makefile scripts/install_promtool.sh | $(BIN)/uv
	sh scripts/install_promtool.sh .venv/promtool
	$(BIN)/uv pip install --quiet --python $(BIN)/python --target .venv/kubernetes-validate kubernetes-validate==1.37.0
	@touch $@

demo: libraries .venv/.built
	$(BIN)/ascend-kv demo

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

test-quick: setup
	$(BIN)/pytest -q tests/unit -m "not full and not npu"
	$(BIN)/pytest -q tests/unit -m "not full and not npu" --emulated

test: lint
	$(call run_tests,not full and not npu)

test-full: lint .venv/.etcd
	$(call run_tests,not npu)

libraries:
	@sh scripts/system_libraries.sh

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv

.venv/.vllm: Makefile pyproject.toml scripts/install_vllm.py | $(BIN)/uv
	$(BIN)/python scripts/install_vllm.py .venv 0.35.0 $(MOONCAKE) pybind11 setuptools --editable .
	@touch $@

.venv/.tools: .venv/.vllm
	$(BIN)/python scripts/install_vllm.py .venv 0.35.0 $(DEV_TOOLS)
	@touch $@

.venv/.old-vllm: .venv/.vllm
	$(BIN)/python scripts/install_vllm.py $(OLD_VLLM) 0.23.0 transformers==5.5.4 $(MOONCAKE) $(TEST_TOOLS) --editable .
	@touch $@

.venv/.old-mooncake: Makefile | $(BIN)/uv
	$(BIN)/uv pip install --quiet --no-deps --python $(BIN)/python --target $(OLD_MOONCAKE_FOLDER) $(OLD_MOONCAKE)
	@touch $@

# Only slow tests use etcd.
.venv/.etcd: scripts/install_etcd.sh | $(BIN)/uv
	sh scripts/install_etcd.sh $(abspath .venv/etcd)
	@touch $@

.venv/.built: .venv/.vllm setup.py $(wildcard csrc/*)
	ASCEND_KV_WERROR=1 $(BIN)/python setup.py --quiet build_ext --inplace --force
	@touch $@

.venv/.acl: scripts/fetch_acl_headers.py | $(BIN)/uv
	$(BIN)/python scripts/fetch_acl_headers.py .venv/acl
	@touch $@

.venv/.ascend: scripts/install_vllm_ascend.py | $(BIN)/uv
	$(BIN)/python scripts/install_vllm_ascend.py .venv/ascend-0.35 0.35.0rc1
	$(BIN)/python scripts/install_vllm_ascend.py .venv/ascend-0.23 0.23.0
	@touch $@
