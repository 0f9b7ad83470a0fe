"""What a wheel must require besides the packages that spaCy finds in its config's functions."""

import ast
import sys
from collections.abc import Iterable, Iterator
from importlib import metadata
from importlib.util import find_spec

from thinc.api import Config

from oarlock import log
from oarlock.model.code import Code
from oarlock.model.packages import language_packages

_CATCHING = {"ImportError", "ModuleNotFoundError", "Exception", "BaseException"}


def requirements(config: Config, code: Code) -> set[str]:
    """Return a requirement for each package that the model's language or its code needs."""
    packages = set(language_packages(config.interpolate()))
    modules = set(_needed(map(ast.parse, [code.source, *dict(code.modules).values()])))
    modules -= {*sys.stdlib_module_names, *code.names, "spacy"}
    providers = metadata.packages_distributions() if modules else {}
    for module in sorted(modules):
        if module in providers:
            packages.add(providers[module][0])
        else:
            log.warning(
                f"{code.path} imports {module}, which is in no package. The wheel lacks it."
            )
    return set(map(_at_least_installed, packages))


def _at_least_installed(package: str) -> str:
    try:
        return f"{package}>={metadata.version(package).partition('+')[0]}"
    except metadata.PackageNotFoundError:
        return package


def _needed(nodes: Iterable[ast.AST]) -> Iterator[str]:
    """Yield the top-level modules that these statements import and cannot do without."""
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            if node.module and not node.level:
                yield node.module.partition(".")[0]
        elif isinstance(node, ast.Try):
            if fallbacks := list(filter(_is_fallback, node.handlers)):
                yield from _needed(fallbacks)
            else:
                yield from _needed([*node.body, *node.orelse])
            yield from _needed(node.finalbody)
        elif isinstance(node, ast.If) and _is_dispensable(node):
            yield from _needed(node.orelse)
        elif not (isinstance(node, ast.With) and any(map(_suppresses, node.items))):
            yield from _needed(ast.iter_child_nodes(node))


def _is_fallback(handler: ast.ExceptHandler) -> bool:
    """Say whether a handler lets the code go on after a failed import."""
    catches = handler.type is None or bool(_names(handler.type) & _CATCHING)
    raises = any(isinstance(node, ast.Raise) for node in ast.walk(handler))
    if not catches or raises or "exit" in _names(handler):
        return False
    return all(module in sys.modules or find_spec(module) for module in _needed(handler.body))


def _is_dispensable(branch: ast.If) -> bool:
    """Say whether a branch is only for type checkers, for a script, or for an optional package."""
    if isinstance(branch.test, ast.UnaryOp):
        return False
    is_for_script = ast.unparse(branch.test) == "__name__ == '__main__'"
    return is_for_script or bool(_names(branch.test) & {"TYPE_CHECKING", "find_spec"})


def _suppresses(item: ast.withitem) -> bool:
    names = _names(item.context_expr)
    return "suppress" in names and bool(names & _CATCHING)


def _names(tree: ast.AST) -> set[str]:
    """Return the variables and attributes that a piece of code names."""
    names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    return names | {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
