"""Flows whose parameters, and so the form in Prefect's UI, are made from the spec."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import MISSING, Field, field, fields, make_dataclass
from functools import cache, update_wrapper
from typing import Any, get_args, get_origin

from prefect import Flow, flow
from prefect.context import FlowRunContext

from oarlock import spec
from oarlock.run.job import dotted


def flow_with(
    name: str, options: Iterable[Field], order: str
) -> Callable[[Callable[..., dict[str, Any]]], Flow]:
    """Make a flow of a function that takes every one of `options` as a keyword.

    `order` names those that callers may give by position. A new option needs no entry there.
    """
    named = {one.name: one for one in options if one.name not in spec.NOT_PARAMETERS}
    ordered = [named[name] for name in dict.fromkeys([*order.split(), *named])]
    signature = inspect.Signature(list(map(_parameter, ordered)))
    described = "".join(f"\n    {one.name}: {one.metadata['description']}" for one in ordered)

    def made(work: Callable[..., dict[str, Any]]) -> Flow:
        def call(*args: Any, **kwargs: Any) -> dict[str, Any]:
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            return work(**merged(_stored(), bound.arguments))

        update_wrapper(call, work, ("__module__", "__name__", "__qualname__"))
        call.__signature__ = signature  # type: ignore[attr-defined]
        call.__doc__ = f"{work.__doc__}\n\nArgs:{described}"
        # A run may give part of a section, so `spec` checks the options once they are merged.
        settings: Any = {"persist_result": True, "validate_parameters": False}
        return flow(name=name, description=work.__doc__, **settings)(call)

    return made


@cache
def _partial(section: Any) -> Any:
    """For the form, which Prefect's server enforces: any key may be left out, or be null."""

    def relaxed(one: Field) -> tuple[str, Any, Any]:
        kind: Any = one.type
        if mapping := next(
            (k for k in (kind, *get_args(kind)) if get_origin(k) in (dict, Mapping)), None
        ):
            kind = dict[str, get_args(mapping)[1] | None]  # type: ignore[misc]
        default = None if one.default is MISSING else one.default
        return one.name, kind | None, field(default=default, metadata=one.metadata)

    own = {"__doc__": section.__doc__, "__pydantic_config__": section.__pydantic_config__}
    return make_dataclass(section.__name__, map(relaxed, fields(section)), namespace=own)


def _stored() -> dict[str, Any]:
    """The parameters of the deployment that this run is of, if it is of one."""
    context: Any = FlowRunContext.get()
    if not (context and context.flow_run and context.flow_run.deployment_id):
        return {}
    return context.client.read_deployment(context.flow_run.deployment_id).parameters


def merged(stored: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """Prefect lets a run's section replace the deployment's. Here it adds to it."""
    found = dict(given)
    for name, section in given.items():
        before = stored.get(name) if isinstance(stored.get(name), dict) else {}
        if isinstance(section, dict) and name == "overrides":
            before, section = dotted(before or {}), dotted(section)
            found[name] = {
                k: v
                for k, v in (before | section).items()
                if v is not None or before.get(k) is None
            }
        elif isinstance(section, dict):
            if name == "cluster" and _is_elsewhere(before or {}, section):
                before = {
                    key: one for key, one in (before or {}).items() if key in ("workers", "wait")
                }
            found[name] = _joined(before or {}, section, keeps_nulls=False)
    return found


def _is_elsewhere(before: dict[str, Any], given: dict[str, Any]) -> bool:
    kind = before.get("kind", "local")
    return (bool(given.get("address")) and kind != "local") or given.get("kind", kind) != kind


def _joined(before: dict[str, Any], given: dict[str, Any], keeps_nulls: bool) -> dict[str, Any]:
    found = dict(before)
    for key, value in given.items():
        if isinstance(value, dict) and isinstance(before.get(key), dict):
            found[key] = _joined(before[key], value, keeps_nulls=key.endswith("options"))
        elif value is None and (before.get(key) is not None or not keeps_nulls):
            found.pop(key, None)
        else:
            found[key] = value
    return found


def _parameter(one: Field) -> inspect.Parameter:
    annotation: Any
    default, annotation = one.default, one.type
    if section := spec.section_of(one):
        default, annotation = None, _partial(section)
    if spec.is_required(one):
        default = inspect.Parameter.empty
    elif section:
        annotation |= None
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    return inspect.Parameter(one.name, kind, default=default, annotation=annotation)
