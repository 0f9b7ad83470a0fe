"""Flows whose parameters, and so the form in Prefect's UI, are made from the spec."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import MISSING, Field, field, fields, make_dataclass
from functools import cache, update_wrapper
from typing import Any, get_args, get_origin

from prefect.context import FlowRunContext

from oarlock import spec
from oarlock.run.job import dotted


def with_parameters(
    options: Iterable[Field],
) -> Callable[[Callable[[dict[str, Any]], Any]], Callable[..., Any]]:
    """Give a flow's function these options as its parameters, and hand them on as one dict.

    Those that the Python function of the same name takes by position can be given so here too.
    """
    taken = [one for one in options if one.name not in spec.NOT_PARAMETERS]
    taken.sort(key=lambda one: bool(one.kw_only))
    signature = inspect.Signature([_parameter(one) for one in taken])
    described = "".join(f"\n    {one.name}: {one.metadata['description']}" for one in taken)

    def decorate(body: Callable[[dict[str, Any]], Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            return body(merged(_stored(), bound.arguments))

        update_wrapper(call, body, ("__module__", "__name__", "__qualname__"), ())
        del call.__wrapped__  # type: ignore[attr-defined]
        call.__signature__ = signature  # type: ignore[attr-defined]
        call.__doc__ = f"{body.__doc__}\n\nArgs:{described}"
        return call

    return decorate


@cache
def _partial(section: Any) -> Any:
    """Return a section for Prefect's form, in which any key may be left out or be null."""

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
    """Return the parameters of the deployment that this run is of, if it is of one."""
    context: Any = FlowRunContext.get()
    if not (context and context.flow_run and context.flow_run.deployment_id):
        return {}
    return context.client.read_deployment(context.flow_run.deployment_id).parameters


def merged(stored: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """Return a run's parameters, with each section added to the deployment's.

    Prefect would let it replace that. A null removes a key that the deployment has.
    """
    found = dict(given)
    for name, section in given.items():
        if not isinstance(section, dict):
            continue
        before = stored[name] if isinstance(stored.get(name), dict) else {}
        if name == "overrides":
            found[name] = _merged_overrides(dotted(before), dotted(section))
            continue
        if name == "cluster" and _is_elsewhere(before, section):
            before = {key: before[key] for key in ("workers", "wait") if key in before}
        found[name] = _joined(before, section, keeps_nulls=False)
    return found


def _merged_overrides(before: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """A null that removes nothing is a value for spaCy."""
    removed = {key for key, value in given.items() if value is None and before.get(key) is not None}
    return {key: value for key, value in (before | given).items() if key not in removed}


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
    kind = (
        inspect.Parameter.KEYWORD_ONLY if one.kw_only else inspect.Parameter.POSITIONAL_OR_KEYWORD
    )
    return inspect.Parameter(one.name, kind, default=default, annotation=annotation)
