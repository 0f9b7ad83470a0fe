"""The uncertainty of scores from scorers that can only be run: custom ones, and the linker's."""

from collections.abc import Callable, Iterable, Sequence
from numbers import Real
from typing import Any

import numpy
from spacy.training import Example

from oarlock import progress
from oarlock.errors import describe
from oarlock.scoring.bootstrap import RESAMPLES, Estimate

RUNS = 100
MOST_DOCS = 64
"""Resamples are no larger than this, and their spread is scaled to the whole (m out of n)."""


def estimates(
    scorers: Iterable[Callable[[Sequence[Example]], Any]],
    examples: Sequence[Example],
    wanted: dict[str, float],
) -> dict[str, Estimate]:
    """`wanted` holds the scores on all examples."""
    found, size = {}, min(len(examples), MOST_DOCS)
    drawn = numpy.random.default_rng(0).integers(len(examples), size=(RUNS, size)) if size else ()
    for score in scorers if wanted else ():
        runs: list[dict[str, Any]] = []
        try:
            for indices in drawn:
                runs.append(score([examples[index] for index in indices]))
                if not wanted.keys() & runs[0].keys():
                    break
        except Exception as error:
            progress.say(
                f"Warning: no interval from a scorer that failed on a resample: {describe(error)}"
            )
            continue
        for name in wanted.keys() & runs[0].keys():
            values = numpy.array(
                [v if isinstance(v := run.get(name), Real) else numpy.nan for run in runs]
            )
            if not numpy.isnan(values).all():
                spread = (values - numpy.nanmean(values)) * (size / len(examples)) ** 0.5
                found[name] = Estimate(wanted[name], wanted[name] + numpy.resize(spread, RESAMPLES))
    return found
