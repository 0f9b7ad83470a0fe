"""Starting spaCy without PyTorch, and Arrow without pandas, in a process that needs neither.

Where they are installed, Thinc imports PyTorch and spaCy imports the transformer plug-ins, which
takes several seconds and 200 MB in every process.
"""

import gc
import re
import sys
from functools import lru_cache

WITHOUT_TORCH = "OARLOCK_WITHOUT_TORCH"
"""This variable is set in the environment of such a child process."""

# The last three can bring in another model, which may be a transformer.
_MAY_NEED_TORCH = re.compile(
    r"torch|transformer|base_model|\bsource\b"
    r"|(?<![@\w])vectors\"?\s*[=:]\s*(?!null|\{|\$\{paths\.vectors\})\S",
    re.I,
)
_TRANSFORMERS = ("spacy_transformers", "spacy_curated_transformers")
_PLAIN = ("oarlock", "spacy", "spacy_legacy", "spacy_loggers", "spacy_lookups_data", "srsly")


def may_need_torch(config: str, code: object) -> bool:
    """Say whether a config's text, with any overrides as JSON, or custom code may need PyTorch.

    Custom code may need anything.
    """
    return bool(code or _MAY_NEED_TORCH.search(config))


def collect_seldom() -> None:
    """Have Python search for garbage less often, in a process that is Oarlock's own.

    At Python's own rate, the searches take a quarter of the time that large imports do.
    """
    gc.set_threshold(10_000)


def hide_torch() -> None:
    """Keep Thinc from importing PyTorch. Call this before spaCy is imported.

    Only Thinc is deceived: PyTorch can still be imported.
    """
    sys.meta_path.insert(0, _Hiding())


class _Hiding:
    """An import hook that fails Thinc's import of PyTorch, and drops the transformer plug-ins."""

    def find_spec(self, name: str, *_: object, **__: object) -> None:
        thinc = sys.modules.get("thinc.compat")
        if name != "torch" or thinc is None or hasattr(thinc, "has_torch"):
            return
        import catalogue

        def package_of(point: "catalogue.importlib_metadata.EntryPoint") -> str:
            return point.module.partition(".")[0]

        points = catalogue.AVAILABLE_ENTRY_POINTS
        groups = {group for group in points.groups if group.startswith(("spacy_", "thinc_"))}
        groups.discard("spacy_models")
        plugins = [point for group in groups for point in points.select(group=group)]
        # What another plug-in registers may need PyTorch under any name.
        if all(package_of(point) in _PLAIN + _TRANSFORMERS for point in plugins):
            all_points = (point for group in points.groups for point in points.select(group=group))
            kept = [point for point in all_points if package_of(point) not in _TRANSFORMERS]
            catalogue.AVAILABLE_ENTRY_POINTS = catalogue.importlib_metadata.EntryPoints(kept)
            raise ModuleNotFoundError(name)


def remember_msgpack_hooks() -> None:
    """Have srsly search for its msgpack hooks only when more has been registered.

    It searches all entry points whenever it packs or unpacks, which spaCy does for each Doc. That
    takes longer than making the Doc.
    """
    import catalogue
    from srsly.msgpack import msgpack_decoders, msgpack_encoders

    for registry in (msgpack_decoders, msgpack_encoders):
        # The number of registered functions is the cache's key.
        cached = lru_cache(1)(lambda _, own=registry: catalogue.Registry.get_all(own))
        registry.get_all = lambda cached=cached: cached(len(catalogue.REGISTRY))


class _WithoutPandas:
    def find_spec(self, name: str, *_: object, **__: object) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name)


def keep_pandas_unloaded() -> None:
    """Make Arrow's first array while pandas is hidden.

    That array would load pandas, for 40 MB, only to ask whether it was given a Series. Arrow asks
    once. Whatever needs pandas later, such as `to_pandas`, still imports it.
    """
    import pyarrow as pa

    absent = _WithoutPandas()
    sys.meta_path.insert(0, absent)
    try:
        pa.array([])
    finally:
        sys.meta_path.remove(absent)
