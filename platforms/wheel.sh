#!/usr/bin/env bash
# wheel.sh linux|arm|windows: builds that system's wheel into dist/. The compiler is Clang, as the ziglang package has
# it, which brings each system's C library.
source platforms/common.sh

case $1 in
linux) target=x86_64-linux-gnu.2.17 tag=manylinux_2_17_x86_64 ;;
# What the stable ABI needs of Python's headers is the same on every 64-bit Linux.
arm) target=aarch64-linux-gnu.2.17 tag=manylinux_2_17_aarch64 ;;
windows)
    target=x86_64-windows-gnu tag=win_amd64
    fetch_python windows win-64
    export CFLAGS="'-I$ENVIRONMENTS/windows/include'" LDFLAGS="'-L$ENVIRONMENTS/windows/libs'"
    ;;
esac

# From the sdist, which shows that it is whole and keeps files of earlier builds out.
CC="'$BIN/python' -m ziglang cc -target $target" _PYTHON_HOST_PLATFORM=$tag \
    "$BIN/uv" build --quiet --python "$BIN/python" --no-build-isolation --wheel --out-dir dist "$(ls -t dist/*.tar.gz | head -1)"
