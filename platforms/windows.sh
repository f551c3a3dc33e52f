#!/usr/bin/env bash
# windows.sh PYTEST-ARGUMENTS: runs tests with Windows' own Python under Wine, on the installed wheel.
source platforms/common.sh
home=$ENVIRONMENTS/windows

need wine wine64
fetch_python windows win-64
install "$home/Lib/site-packages" x86_64-pc-windows-msvc "$(ls -t dist/*-win_amd64.whl | head -1)[lmdb,table]" pandas

# Wine's own C library lacks functions, so Python's copy of Microsoft's comes first. A crash must open no debugger.
export WINEPREFIX=$ENVIRONMENTS/wine WINEDEBUG=-all WINEDLLOVERRIDES="ucrtbase=n,b;winedbg.exe=d;mscoree,mshtml="
export WINEPATH="Z:$home;Z:$home/Library/bin" KMP_AFFINITY=disabled
[[ -d $WINEPREFIX ]] || wine winecfg -v win10
[[ -f $home/bcryptprimitives.dll ]] || "$BIN/python" -m ziglang cc -target x86_64-windows-gnu -shared \
    platforms/bcryptprimitives.c -ladvapi32 -o "$home/bcryptprimitives.dll"

# Python under Wine 8 takes its standard streams only as pipes. PYTHONSAFEPATH hides the checkout's package.
: | PYTHONSAFEPATH=1 LAZYDATA_TEST_APPROXIMATE=1 wine "$home/python.exe" -m pytest -q "$@" 2>&1 | cat
