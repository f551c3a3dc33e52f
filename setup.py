"""Builds the kernels. pyproject.toml has everything else.

The same sources make two modules: `_native` with the CPU's vector instructions, and `_plain` without. If they cannot be
built, the package installs without them, and keeps the cause for the set-up line, since pip hides a build's output.
"""

import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCES = Path("lightning_lazydata/kernels/csrc")
# A wheel for another system names it in _PYTHON_HOST_PLATFORM, which this follows.
TARGET = sysconfig.get_platform().replace("universal2", platform.machine())
# A product and a sum must round one after the other, as they do in the libraries.
FLAGS = ["-O3", "-g0", "-ffp-contract=off", "-fno-math-errno", "-fvisibility=hidden", "-Wno-psabi", "-shared"]
VECTORS = ["-funroll-loops", *["-mavx2", "-mfma"] * TARGET.endswith(("x86_64", "amd64"))]


def words(variable: str) -> list[str]:
    return shlex.split(os.environ.get(variable, ""))


def compiler() -> list[str]:
    if sys.platform == "win32":
        # Microsoft's compiler has no vector types. This is Clang, from PyPI.
        return words("CC") or [sys.executable, "-m", "ziglang", "cc", "-target", "x86_64-windows-gnu"]
    configured = shlex.split(sysconfig.get_config_var("CC") or "cc")
    return words("CC") or (configured if shutil.which(configured[0]) else ["cc"])


def system_flags() -> list[str]:
    if TARGET.startswith("win"):
        # GCC cannot align the stack for AVX there. Clang can, and does not know this option.
        is_gcc = "gcc" in Path(compiler()[0]).name
        unaligned = ["-Wa,-muse-unaligned-vector-move"] * is_gcc
        return ["-DMS_WIN64", *unaligned, f"-L{Path(sys.base_prefix, 'libs')}", "-lpython3"]
    if TARGET.startswith("macosx"):
        return [*words("ARCHFLAGS"), "-undefined", "dynamic_lookup"]
    return ["-fPIC", "-lm"]


class BuildKernels(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")) + (".pyd" if TARGET.startswith("win") else ".abi3.so")

    def run(self) -> None:
        note = Path(self.get_ext_fullpath(self.extensions[0].name)).with_name("not_built.txt")
        note.parent.mkdir(parents=True, exist_ok=True)
        note.unlink(missing_ok=True)
        for extension in self.extensions:
            if cause := self.why_not_built(extension):
                if "CIBUILDWHEEL" in os.environ or "_PYTHON_HOST_PLATFORM" in os.environ:
                    sys.exit(f"A wheel for others must have the kernels, and {cause}")
                note.write_text(cause, encoding="utf-8")
                return

    def why_not_built(self, extension: Extension) -> str | None:
        """Builds the module, and returns the cause if that fails."""
        out = Path(self.get_ext_fullpath(extension.name))
        out.unlink(missing_ok=True)
        # Some compilers leave other files beside their output.
        made = Path(self.build_temp, out.name)
        made.parent.mkdir(parents=True, exist_ok=True)
        command = [*compiler(), *words("CFLAGS"), *FLAGS, *extension.extra_compile_args, *extension.sources]
        command += [f"-I{sysconfig.get_path('include')}", *words("LDFLAGS"), *system_flags(), "-o", str(made)]
        try:
            done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        except OSError:
            return f"no C compiler was found as {command[0]}"
        print(done.stderr, end="", file=sys.stderr)
        if done.returncode:
            lines = done.stderr.splitlines() or [f"exit status {done.returncode}"]
            return f"{command[0]} failed: {next((line for line in lines if 'error' in line), lines[-1])}"
        shutil.move(made, out)
        return None


def module(name: str, flags: list[str]) -> Extension:
    sources, headers = (sorted(file.as_posix() for file in SOURCES.rglob(pattern)) for pattern in ("*.c", "*.h"))
    return Extension(
        f"lightning_lazydata.kernels.{name}",
        sources,
        depends=headers,
        extra_compile_args=flags,
        py_limited_api=True,
        optional=True,
    )


setup(ext_modules=[module("_native", VECTORS), module("_plain", ["-DPLAIN"])], cmdclass={"build_ext": BuildKernels})
