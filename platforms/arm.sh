#!/usr/bin/env bash
# arm.sh PYTEST-ARGUMENTS: runs tests with a Python for 64-bit ARM under QEMU, on the installed wheel.
source platforms/common.sh
home=$ENVIRONMENTS/arm

need qemu-user libc6-arm64-cross
fetch_python arm linux-aarch64
install "$home/lib/python3.11/site-packages" aarch64-manylinux_2_28 "$(ls -t dist/*_aarch64.whl | head -1)"

# The CPU of a Graviton 2. PYTHONSAFEPATH hides the checkout's package.
PYTHONSAFEPATH=1 LAZYDATA_TEST_APPROXIMATE=1 LAZYDATA_TEST_X86_PYTHON=$BIN/python \
    qemu-aarch64 -cpu neoverse-n1 -L /usr/aarch64-linux-gnu "$home/bin/python3.11" -m pytest -q "$@"
