"""Builds the CUDA extension and the native CPU engine. The rest is described in pyproject.toml.

For each, a trial build that uses none of our sources comes first. If it fails, the machine's tools
are at fault, and the package installs without that extension. An error after it is ours, and is an
error.

FASTFORMER_SKIP_EXTENSION=1 installs without both, and =cuda or =cpu without that one.
FASTFORMER_REQUIRE_EXTENSION=1 makes missing or unfit tools an error. It takes =cuda and =cpu too.
FASTFORMER_CUDA_ARCHS="80 90" chooses the GPUs to compile for.
"""

import os
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

sys.path.insert(0, str(Path(__file__).resolve().parent))  # pip leaves this folder off the path

from build_support import cpu, cuda, tools

KINDS = {"fastformer._C": "cuda", "fastformer._cpu": "cpu"}
BUILDERS = {"fastformer._C": cuda, "fastformer._cpu": cpu}


def is_set_for(variable: str, name: str) -> bool:
    value = os.environ.get(variable, "").lower()
    if value in KINDS.values():
        return value == KINDS[name]
    return value not in ("", "0", "false", "no", "off")


def go_without(name: str, reason: str) -> None:
    title = BUILDERS[name].TITLE
    if is_set_for("FASTFORMER_REQUIRE_EXTENSION", name):
        sys.exit(f"fastformer: cannot build the {title}: {reason}")
    print(f"fastformer: installing without the {title}: {reason}", file=sys.stderr)


def is_attempted(name: str) -> bool:
    skipped = is_set_for("FASTFORMER_SKIP_EXTENSION", name)
    reason = "FASTFORMER_SKIP_EXTENSION is set" if skipped else BUILDERS[name].obstacle()
    if reason:
        go_without(name, reason)
    return not reason


class BuildWithNinja(build_ext):
    def run(self) -> None:
        self.toolchains = {}
        for name in (ext.name for ext in self.extensions):
            builder, folder = BUILDERS[name], Path(self.build_temp, KINDS[name])
            chosen = tools.missing_build_requirement() or builder.choose_toolchain(folder)
            if isinstance(chosen, str):
                go_without(name, chosen)
            else:
                print(f"fastformer: building the {builder.TITLE} by {chosen}", file=sys.stderr)
                self.toolchains[name] = chosen
        for name in BUILDERS.keys() - self.toolchains.keys():  # or an earlier build's is packed
            Path(self.build_lib, self.get_ext_filename(name)).unlink(missing_ok=True)
        self.extensions = [ext for ext in self.extensions if ext.name in self.toolchains]
        super().run()

    def build_extension(self, ext: Extension) -> None:
        target = Path(self.get_ext_fullpath(ext.name)).resolve()
        folder = Path(self.build_temp, KINDS[ext.name])
        BUILDERS[ext.name].build(self.toolchains[ext.name], target, folder)


extensions = [Extension(name, BUILDERS[name].SOURCES) for name in filter(is_attempted, BUILDERS)]
setup(ext_modules=extensions, cmdclass={"build_ext": BuildWithNinja})
