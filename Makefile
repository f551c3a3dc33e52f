PYTHON ?= python3
BIN := .venv/bin

KERNELS := $(wildcard lightning_lazydata/kernels/*.c)
INCLUDE = -I$(shell $(BIN)/python -c "import sysconfig; print(sysconfig.get_path('include'))")
WARNINGS := -Wall -Wextra -Wconversion -Wshadow -Werror

.PHONY: demo test quick lint sanitize

demo: .venv/installed
	$(BIN)/python examples/train.py

# Tests start dozens of Pythons, and with PYTHONDONTWRITEBYTECODE set, each would compile the package anew.
test: .venv/installed
	$(BIN)/python -m compileall -q lightning_lazydata tests/support
	$(BIN)/python -m pytest -q -n 2 --dist worksteal

quick: .venv/installed
	$(BIN)/python -m pytest -q -n 2 --dist worksteal -m "not slow"

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(CC) -fsyntax-only $(WARNINGS) $(INCLUDE) $(KERNELS)

# The kernels' tests, on a copy of the package whose kernels are built with AddressSanitizer and UBSan.
sanitize: .venv/installed
	rm -rf build/sanitized && mkdir -p build/sanitized
	cp -r lightning_lazydata tests/kernels/*.py build/sanitized
	$(CC) -shared -fPIC -O2 -g -ffp-contract=off -fsanitize=address,undefined -fno-sanitize-recover=all \
		$(WARNINGS) $(INCLUDE) $(KERNELS) -o build/sanitized/lightning_lazydata/kernels/_native.abi3.so
	cd build/sanitized && LD_PRELOAD=$$($(CC) -print-file-name=libasan.so) ASAN_OPTIONS=detect_leaks=0 PYTHONMALLOC=malloc \
		$(abspath $(BIN))/python -m pytest -q -s -c /dev/null -p no:cacheprovider test_*.py

# Installing also builds the kernels, in place.
.venv/installed: pyproject.toml $(KERNELS) $(wildcard lightning_lazydata/kernels/*.h)
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@
