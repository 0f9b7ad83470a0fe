"""The user's `--code`, carried by value so that it reaches workers that cannot see its files."""

import ast
import linecache
import os
import sys
import threading
import traceback
from collections.abc import Iterator
from dataclasses import dataclass, field
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import decode_source
from pathlib import Path
from types import ModuleType
from typing import Any

from oarlock.errors import InputError, describe, machine_fault
from oarlock.patches.imports import WITHOUT_TORCH, may_need_torch
from oarlock.storage.fingerprint import fingerprint
from oarlock.storage.location import Location

LOADING = threading.RLock()
"""spaCy fills its registries as they are first used, which two threads must not do at once."""
MOST_MODULES = 2000
_MAIN = "oarlock_code_"


@dataclass(frozen=True)
class Code:
    """The user's Python file, and the modules that it imports. All is empty if there is none."""

    path: str = ""
    source: str = ""
    """For a package, this is the line that imports it."""
    modules: tuple[tuple[str, str], ...] = ()
    """The path of each module below `root`, and its text."""
    root: str = field(default="", compare=False)

    @classmethod
    def read(cls, file: str | os.PathLike[str] | None) -> "Code":
        """Read a file or a package without running it. With None, return empty code."""
        if file is None:
            return cls()
        place = Location.of(file)
        if not place.is_local:
            return cls(str(place), _text_of(place))
        root, name = _importable(place.path)
        source = f"import {name}\n" if name else _text_of(place)
        return cls(str(place), source, _local_modules(source, root, place.path), str(root))

    @classmethod
    def stored(cls, main: Location, modules: Location) -> "Code":
        """Return the code that `store` has written, which is empty if there was none."""
        if not main.exists():
            return cls()
        files = modules.files() if modules.exists() else ()
        texts = tuple((name, (modules / name).read().decode()) for name in sorted(files))
        return cls(str(main), main.read().decode(), texts, str(modules))

    def store(self, main: Location, modules: Location) -> None:
        """Write the file, and the modules into a folder, if there is any code."""
        for name, text in self.modules:
            (modules / name).write(text.encode())
        if self.source:
            main.write(self.source.encode())

    @property
    def digest(self) -> str:
        """The fingerprint of all the source texts."""
        return fingerprint(self.source, *self.modules)

    @property
    def names(self) -> set[str]:
        """The top-level names of its modules."""
        return {name.partition("/")[0].removesuffix(".py") for name, _ in self.modules}

    def isolation(self, config: str = "") -> str:
        """Return the name of the processes that can run this code with a config's text."""
        return self.digest if may_need_torch(config, self.source) else WITHOUT_TORCH

    def load(self) -> None:
        """Run the file, once in each process, so that it registers its functions with spaCy."""
        name = f"{_MAIN}{self.digest}"
        if not self.source or name in sys.modules:
            return
        if self.modules:
            _Importer.install(self)
        module = sys.modules[name] = ModuleType(name)
        try:
            _execute(module, self.source, self._main_file)
        except Exception as error:
            del sys.modules[name]
            raise machine_fault(error) or InputError(
                f"{self.place_of(error) or self.path}: {describe(error)}. Fix the code."
            ) from None

    def place_of(self, error: BaseException) -> str | None:
        """Return the innermost line of this code in an error's traceback, if it has one."""
        files = {f"{self.root}/{name}" for name, _ in self.modules} | {self.path}
        frames = [(one.filename, one.lineno) for one in traceback.extract_tb(error.__traceback__)]
        if isinstance(error, SyntaxError):
            frames.append((str(error.filename), error.lineno))
        return next((f"{file}, line {line}" for file, line in frames[::-1] if file in files), None)

    @property
    def _main_file(self) -> str:
        is_a_module = any(f"{self.root}/{name}" == self.path for name, _ in self.modules)
        return "<--code>" if is_a_module else self.path


def _text_of(file: Location) -> str:
    try:
        return decode_source(file.read())
    except (OSError, SyntaxError, UnicodeError) as error:
        raise InputError(f"{file} cannot be read as Python code: {error}") from None


def _importable(path: Path) -> tuple[Path, str | None]:
    """Return the folder from which the code imports, and its own name there if it needs one.

    A file needs one if it imports from the package that it is in.
    """
    root = path.parent
    while (root / "__init__.py").is_file():
        root = root.parent
    parts = path.relative_to(root).with_suffix("").parts
    if path.is_dir():
        if not (path / "__init__.py").is_file():
            raise InputError(f"{path} has no __init__.py. Give --code a Python file or a package.")
    elif not set(_imported(_text_of(Location.of(path)))) & {"", *parts[:-1][:1]}:
        return path.parent, None
    if not all(part.isidentifier() for part in parts):
        raise InputError(f"Python cannot import {'.'.join(parts)}, which is {path}. Rename it.")
    return root, ".".join(parts).removesuffix(".__init__")


def _imported(source: str) -> Iterator[str]:
    """Yield the top-level name of each import. That of a relative one is empty."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return  # Running it names the line.
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield "" if node.level else str(node.module).partition(".")[0]


def _local_modules(source: str, root: Path, given: Path) -> tuple[tuple[str, str], ...]:
    """Return the modules and packages in a folder that a text imports, directly or not."""
    found: dict[str, str] = {}
    waiting, met = [source], {"", *sys.stdlib_module_names}
    while waiting:
        for name in set(_imported(waiting.pop())) - met:
            met.add(name)
            for file in _files_of(name, root):
                waiting.append(text := _text_of(Location.of(file)))
                found[file.relative_to(root).as_posix()] = text
                if len(found) > MOST_MODULES:
                    raise InputError(
                        f"{given} imports over {MOST_MODULES:,} modules from {root}. Install "
                        "those as a package, and move the file elsewhere."
                    )
    return tuple(sorted(found.items()))


def _files_of(name: str, root: Path) -> Iterator[Path]:
    """Yield the files that Python would import under a name, if a folder were first on its path."""
    found = PathFinder.find_spec(name, [str(root)])
    if found is None or root.name in ("site-packages", "dist-packages"):
        return
    if found.submodule_search_locations is None:
        yield from root.glob(f"{name}.py")
    # A folder without `__init__.py` yields to an installed package of its name.
    elif found.origin or not getattr(PathFinder.find_spec(name), "origin", None):
        for file in (root / name).rglob("*.py"):
            if all(map(str.isidentifier, file.relative_to(root).with_suffix("").parts)):
                yield file


def _execute(module: ModuleType, source: str, file: str) -> None:
    """Run a module's text. Tracebacks and spaCy's own checks find it under its file's name."""
    module.__file__ = file
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    exec(compile(source, file, "exec"), module.__dict__)


class _Importer(MetaPathFinder, Loader):
    """Imports the modules of one `Code` from their texts."""

    def __init__(self, code: Code) -> None:
        self._code = code
        self._texts = dict(code.modules)

    @classmethod
    def install(cls, code: Code) -> None:
        """Put the code's modules in the place of any that earlier code has under their names."""
        for earlier in [one for one in sys.meta_path if isinstance(one, cls)]:
            if earlier._code.names & code.names:
                sys.meta_path.remove(earlier)
                sys.modules.pop(f"{_MAIN}{earlier._code.digest}", None)
                for name, module in list(sys.modules.items()):
                    is_theirs = name.partition(".")[0] in earlier._code.names
                    if is_theirs and getattr(module, "__loader__", None) is earlier:
                        del sys.modules[name]
        sys.meta_path.insert(0, cls(code))

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        stem = name.replace(".", "/")
        if any(file.startswith(f"{stem}/") for file in self._texts):
            found = ModuleSpec(name, self, loader_state=f"{stem}/__init__.py", is_package=True)
            found.submodule_search_locations = [f"{self._code.root}/{stem}"]
            return found
        if f"{stem}.py" in self._texts:
            return ModuleSpec(name, self, loader_state=f"{stem}.py")
        return None

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__
        file = module.__spec__.loader_state
        _execute(module, self._texts.get(file, ""), f"{self._code.root}/{file}")
