"""Finds and runs the host's C++ compiler."""

import functools
import os
import re
import shlex
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from aiogpu._errors import CompileError
from aiogpu._program.compiling import diagnosis

# These would add headers that the cache knows nothing of.
_SEARCH_PATHS = ("CPATH", "CPLUS_INCLUDE_PATH")
_REMEDY = "Install GCC or Clang (on Debian, `apt install g++`), or name one in $CXX."
_GPU_HEADER = re.compile(
    r"(?:cub|thrust|cuda|cupy|cutlass|cute|cooperative_groups|nv)/|mma\.h|cuda\w*\.h|curand|cublas"
)
_GPU_NAME = re.compile(
    r"error: .*?'((?:tex|surf)(?:[123]D|Cubemap)\w*|cuda(?:Texture|Surface)Object_t|nvcuda|wmma"
    r"|__pipeline_\w+|__cluster\w+|__cvta\w+|__v[a-z]+[24]|__\w+_r[zud]|[jy][01n]f|r?normf?|erfcxf?)'"
)


@dataclass(frozen=True, slots=True)
class Compiler:
    command: tuple[str, ...]
    version: str
    """With `command`, this identifies the compiler in cache keys."""

    def run(self, arguments: list[str], text: str, directory: Path, subject: str) -> str:
        """Run in `directory` with `text` as input, and return the output."""
        result = _execute([*self.command, *arguments], text, directory)
        if result.returncode != 0:
            log = result.stderr.strip() or f"{self.command[0]} ended with {result.returncode}"
            raise CompileError(f"Cannot compile {subject} for the CPU device.{_hint(log)}", log)
        return result.stdout


def find_compiler() -> Compiler:
    chosen = os.environ.get("CXX", "").strip() or "c++"
    try:
        words = [chosen] if shutil.which(chosen) else shlex.split(chosen)
    except ValueError:
        words = [chosen]
    program = shutil.which(words[0])
    if program is None:
        raise CompileError(
            f"The CPU device needs a C++ compiler, but found no {chosen!r}. {_REMEDY}"
        )
    status = os.stat(program)
    return _identify((os.path.abspath(program), *words[1:]), status.st_mtime_ns, status.st_size)


@functools.lru_cache(maxsize=8)
def _identify(command: tuple[str, ...], modified: int, size: int) -> Compiler:
    result = _execute([*command, "--version"], "", None)
    if result.returncode != 0:
        raise CompileError(
            f"The compiler {shlex.join(command)} does not work. {_REMEDY}", result.stderr
        )
    return Compiler(command, f"{result.stdout} {os.uname().machine} {modified} {size}")


def _execute(
    command: list[str], text: str, directory: Path | None
) -> subprocess.CompletedProcess[str]:
    environment = {name: value for name, value in os.environ.items() if name not in _SEARCH_PATHS}
    try:
        return subprocess.run(
            command,
            input=text,
            capture_output=True,
            cwd=directory,
            env=environment | {"LC_ALL": "C"},  # _hint reads the messages
            encoding="utf-8",
            errors="replace",
        )
    except OSError as error:
        raise CompileError(f"Cannot run the compiler {command[0]}: {error}. {_REMEDY}") from error


def _hint(log: str) -> str:
    if header := diagnosis.missing_header(log):
        if _GPU_HEADER.match(header):
            return f" The CPU device cannot run code that needs <{header}>: use a GPU."
        return f" {diagnosis.header_advice(header)}"
    if name := _GPU_NAME.search(log):
        return f" The CPU device cannot run code that needs {name[1]}: use a GPU."
    return ""
