"""The user's `--code`, carried by value so that it reaches workers that cannot see the file."""

import linecache
import os
import sys
import threading
import traceback
from dataclasses import dataclass
from importlib.util import decode_source
from types import ModuleType

from oarlock.errors import InputError, describe, machine_fault
from oarlock.patches.imports import WITHOUT_TORCH, may_need_torch
from oarlock.storage.fingerprint import fingerprint
from oarlock.storage.location import Location

LOADING = threading.RLock()
"""spaCy fills its registries as they are first used, which two threads must not do at once."""


@dataclass(frozen=True)
class Code:
    """The path and the text of the user's Python file. Both are empty if there is none."""

    path: str = ""
    source: str = ""

    @classmethod
    def read(cls, file: str | os.PathLike[str] | None) -> "Code":
        """Read a file of code without running it. With None, return empty code."""
        if file is None:
            return cls()
        try:
            return cls(str(Location.of(file)), decode_source(Location.of(file).read()))
        except (OSError, SyntaxError, UnicodeError) as error:
            raise InputError(f"{file} cannot be read as Python code: {error}") from None

    @property
    def digest(self) -> str:
        """The fingerprint of the source text."""
        return fingerprint(self.source)

    def isolation(self, config: str = "") -> str:
        """Return the name of the processes that can run this code with a config's text."""
        return self.digest if may_need_torch(config, self.source) else WITHOUT_TORCH

    def load(self) -> None:
        """Run the file, once in each process, so that it registers its functions with spaCy."""
        name = f"oarlock_code_{self.digest}"
        if not self.source or name in sys.modules:
            return
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = self.path
        lines = self.source.splitlines(keepends=True)
        linecache.cache[self.path] = (len(self.source), None, lines, self.path)
        try:
            exec(compile(self.source, self.path, "exec"), module.__dict__)
        except Exception as error:
            del sys.modules[name]
            line = error.lineno if isinstance(error, SyntaxError) else None
            raise machine_fault(error) or InputError(
                f"{self.path}, line {line or self.line_of(error)}: {describe(error)}. Fix the code."
            ) from None

    def line_of(self, error: BaseException) -> int | None:
        """Return the innermost line of this file in an error's traceback, if it has one."""
        for frame in reversed(traceback.extract_tb(error.__traceback__)):
            if frame.filename == self.path:
                return frame.lineno
        return None
