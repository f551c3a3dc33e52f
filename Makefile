SHELL := bash
PYTHON ?= python3
BIN := .venv/bin
PARALLEL ?= -n 2 --dist worksteal

UV ?= $(BIN)/uv
# Where `windows`, `arm`, `lowest`, `newest` and `figures` install.
export ENVIRONMENTS ?= build/environments
EXTRAS := coco dask kornia lmdb nifti s3 table text tiff video

# tests/released holds batches to the bit. Image libraries round otherwise in other versions and on other systems, so
# there it is asked to allow 1%.
APPROXIMATE := LAZYDATA_TEST_APPROXIMATE=1
PYTEST := $(if $(filter Linux-x86_64,$(shell uname -s)-$(shell uname -m)),,$(APPROXIMATE) )$(BIN)/python -m pytest -q

KERNELS := $(wildcard lightning_lazydata/kernels/csrc/*.c)
INCLUDE = -I$(shell $(BIN)/python -c "import sysconfig; print(sysconfig.get_path('include'))")
VECTORS := $(if $(filter x86_64,$(shell uname -m)),-mavx2 -mfma)
WARNINGS := -Wall -Wextra -Wconversion -Wshadow -Wno-psabi -Werror

# Tests start dozens of Pythons, and with this set, each would compile the package and the tests anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test docs figures integration quick lint sanitize gpu cross sdist wheels windows arm lowest newest constraints

demo: .venv/installed
	$(BIN)/python examples/train.py

test: .venv/installed
	$(PYTEST) $(PARALLEL) -m "not integration"

# The wheel, an S3 server, a Dask cluster, the examples' trainings, and the longest runs of several processes.
integration: .venv/installed
	$(PYTEST) $(PARALLEL) -m integration

quick: .venv/installed
	$(PYTEST) $(PARALLEL) -m "not slow"

# The manual as a site, in build/site. A warning, such as a broken link, is an error.
docs: .venv/installed
	$(BIN)/python docs/make_api.py
	$(BIN)/sphinx-build --quiet --fresh-env --fail-on-warning --nitpicky --conf-dir docs --doctree-dir build/doctrees . build/site
	cp build/site/README.html build/site/index.html

# Measures every figure of the manual, and writes it into the pages. PHOTOS names a folder of JPEGs. ARGS=--trial only
# shows that it all runs. The other loaders stay out of .venv, in a folder of their own.
figures: $(ENVIRONMENTS)/peers/installed
	PYTHONPATH=$(abspath $(<D)) $(BIN)/python benchmarks/figures.py $(PHOTOS) $(ARGS)

$(ENVIRONMENTS)/peers/installed: benchmarks/peers.txt | .venv/installed
	$(UV) pip install --quiet --python $(BIN)/python --target $(@D) --no-deps --no-build-isolation --requirements $<
	touch $@

# Every test that needs a GPU has `cuda` in its name or its case. PHOTOS may name a folder of JPEGs.
gpu: .venv/installed
	$(BIN)/python -c "import torch; assert torch.cuda.is_available(), 'torch finds no GPU'"
	$(PYTEST) -k cuda --ignore tests/released
	$(BIN)/python benchmarks/gpu.py $(PHOTOS)

# Compiles the kernels for the other systems, without warnings. The two files that include Python.h need Windows' own
# headers, so only `make wheels` compiles them for it.
cross: CLANG = $(BIN)/python -m ziglang cc -c -O0 -o build/cross.o $(WARNINGS) $(INCLUDE)
cross: .venv/installed
	mkdir -p build
	for file in $(KERNELS); do $(CLANG) -target aarch64-linux-gnu $$file || exit; done
	for file in $(filter-out %module.c,$(KERNELS)); do \
		$(CLANG) -target x86_64-windows-gnu -mavx2 -mfma $$file && \
		$(CLANG) -target x86_64-windows-gnu -DPLAIN $$file || exit; \
	done

sdist: .venv/installed
	$(UV) build --quiet --python $(BIN)/python --no-build-isolation --sdist --out-dir dist

wheel-%: sdist
	platforms/wheel.sh $*

wheels: wheel-linux wheel-arm wheel-windows

# These two install what they need: Wine or QEMU from Debian, and that system's Python. TESTS is given to pytest.
windows: TESTS = tests/kernels tests/storage tests/cache/test_{compaction,formats,in_use,rescan}.py \
	tests/loading/test_{same_batches,windows}.py tests/sampling/test_resume.py \
	tests/cli/test_{cache_command,info_and_prepare}.py \
	-k "not slow or vectors and not every_colours or test_windows or without_workers and channels_last"
windows: wheel-windows
	platforms/windows.sh $(TESTS)

arm: TESTS = tests/kernels tests/cache/test_other_cpu.py -k "not every_colours and not plain"
arm: wheel-arm
	platforms/arm.sh $(TESTS)

# The quick tests on the lowest versions that pyproject.toml allows, and on Python 3.14. Each installs torch anew.
# The versions are overrides, since the extra `dev` would raise some of them. constraints.txt does not apply.
# transformers is taken out, since it refuses to be imported beside the lowest or the newest tokenizers.
lowest: VERSION := --python 3.11
lowest: RESOLUTION := lowest-direct
# What only tests import, in releases that run on the lowest NumPy and pyarrow.
lowest: ALSO := pandas==2.2.2 datasets==4.0.0
# It needs a later torch.
lowest: WITHOUT := torchcodec
newest: VERSION := --python 3.14
newest: RESOLUTION := highest
lowest newest: TESTS = $(PARALLEL) -m "not slow"
lowest newest: .venv/installed
	$(UV) venv --quiet --clear $(VERSION) $(ENVIRONMENTS)/$@
	$(UV) pip compile --quiet $(VERSION) --resolution $(RESOLUTION) $(EXTRAS:%=--extra %) --no-strip-extras \
		pyproject.toml -o $(ENVIRONMENTS)/$@/versions.txt
	printf '%s\n' $(ALSO) >> $(ENVIRONMENTS)/$@/versions.txt
	$(UV) pip install --quiet --python $(ENVIRONMENTS)/$@ --override $(ENVIRONMENTS)/$@/versions.txt --editable ".[dev]"
	$(UV) pip uninstall --quiet --python $(ENVIRONMENTS)/$@ transformers $(WITHOUT)
	$(APPROXIMATE) $(ENVIRONMENTS)/$@/bin/python -m pytest -q $(TESTS)

# Writes constraints.txt for every system and Python. A version that is there stays while pyproject.toml allows it.
# UPGRADE=--upgrade, or UPGRADE="--upgrade-package numpy", takes newer ones. torch stays at the release of our figures.
constraints:
	printf '%s\n' torch==2.14.1 torchvision==0.29.1 | $(UV) pip compile --quiet --constraints - $(UPGRADE) \
		--universal --python-version 3.11 --fork-strategy fewest --extra dev --no-annotate \
		--custom-compile-command "make constraints" pyproject.toml -o constraints.txt

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(CC) -fsyntax-only $(VECTORS) $(WARNINGS) $(INCLUDE) $(KERNELS)

# The tests of the kernels and the rules, on a copy of the package that is built with AddressSanitizer and UBSan. C++'s
# library is loaded first too, or the sanitizer stops at the first exception inside torch.
sanitize: SANITIZED = -shared -fPIC -O1 -g -ffp-contract=off -fsanitize=address,undefined -fno-sanitize-recover=all \
	$(WARNINGS) $(INCLUDE) $(KERNELS)
sanitize: .venv/installed
	rm -rf build/sanitized && mkdir -p build/sanitized
	cp -r lightning_lazydata tests/kernels/*.py tests/pipeline/test_rules.py tests/support build/sanitized
	$(CC) $(SANITIZED) $(VECTORS) -o build/sanitized/lightning_lazydata/kernels/_native.abi3.so & \
		$(CC) $(SANITIZED) -DPLAIN -o build/sanitized/lightning_lazydata/kernels/_plain.abi3.so && wait $$!
	cd build/sanitized && LD_PRELOAD="$$($(CC) -print-file-name=libasan.so) libstdc++.so.6" \
		ASAN_OPTIONS=detect_leaks=0 PYTHONMALLOC=malloc \
		$(abspath $(BIN))/python -m pytest -q -s -c /dev/null -p no:cacheprovider test_*.py -k "not drawn_for_a_whole_batch"

# Installing also builds the kernels, in place.
.venv/installed: pyproject.toml constraints.txt $(KERNELS) setup.py $(shell find lightning_lazydata/kernels/csrc -name "*.h")
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@
