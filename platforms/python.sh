#!/usr/bin/env bash
# python.sh windows|arm FOLDER: puts that system's own Python into the folder, from conda-forge.
set -euo pipefail
command -v micromamba > /dev/null || { echo "This needs micromamba, to fetch Python for $1." >&2; exit 1; }
declare -A platforms=([windows]=win-64 [arm]=linux-aarch64)
test -d "$2/conda-meta" ||
    micromamba create --quiet --yes --prefix "$2" --platform "${platforms[$1]}" --channel conda-forge python=3.11
