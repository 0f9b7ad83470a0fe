"""Flows whose parameters, and so the form in Prefect's UI, are made from the spec."""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import MISSING, Field
from functools import update_wrapper
from typing import Any

from prefect import Flow, flow

from oarlock import spec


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
            return work(**bound.arguments)

        update_wrapper(call, work, ("__module__", "__name__", "__qualname__"))
        call.__signature__ = signature  # type: ignore[attr-defined]
        call.__doc__ = f"{work.__doc__}\n\nArgs:{described}"
        return flow(name=name, description=work.__doc__, persist_result=False)(call)

    return made


def _parameter(one: Field) -> inspect.Parameter:
    default, annotation = one.default, one.type
    if default is MISSING:
        default = inspect.Parameter.empty
    elif section := spec.section_of(one):
        default, annotation = None, section | None
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    return inspect.Parameter(one.name, kind, default=default, annotation=annotation)
