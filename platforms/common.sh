# What the scripts of this folder share. They run on x86-64 Linux, from the repository's root, through `make`.
set -euo pipefail
BIN=$PWD/.venv/bin
ENVIRONMENTS=$(realpath -m "${ENVIRONMENTS:-build/environments}")

# Installs those of these Debian packages that are missing.
need() {
    dpkg --status "$@" &> /dev/null && return
    local as_root=$([[ $EUID == 0 ]] || echo sudo)
    $as_root apt-get update -qq
    $as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "$@"
}

# fetch_python NAME CONDA-PLATFORM: puts another system's own Python into $ENVIRONMENTS/NAME.
fetch_python() {
    [[ -d $ENVIRONMENTS/$1/conda-meta ]] && return
    command -v micromamba > /dev/null || { echo "Install micromamba, which fetches Python for $2." >&2; exit 1; }
    micromamba create --quiet --yes --prefix "$ENVIRONMENTS/$1" --platform "$2" --channel conda-forge python=3.11
}

# install FOLDER UV-PLATFORM WHEEL OTHERS...: installs these and pytest for another system.
# torch 2.9 is the last whose wheel for ARM comes without gigabytes of CUDA.
install() {
    grep -vE '^(torch=|torchvision|triton|nvidia|cuda)' constraints.txt |
        "$BIN/uv" pip install --quiet --python "$BIN/python" --python-version 3.11 --python-platform "$2" \
            --target "$1" --constraints - --reinstall-package lightning-lazydata \
            "${@:3}" torch==2.9.1 torchvision==0.24.1 pytest
}
