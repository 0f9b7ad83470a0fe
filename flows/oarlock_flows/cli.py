"""The `oarlock` command: what each command does, exit codes, and errors without tracebacks."""

import json
import logging
import os
import signal
import sys
from contextlib import nullcontext, suppress
from dataclasses import asdict, is_dataclass, replace
from pathlib import Path
from typing import Any, NoReturn

from oarlock import api, log, spec
from oarlock.errors import Interrupted, OarlockError, machine_fault
from oarlock.patches.imports import hide_torch, may_need_torch
from oarlock.results import HistoryResult
from oarlock.runtime.signals import on_stop_signals
from oarlock_flows.arguments import parse


def main() -> NoReturn:
    for descriptor, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:  # Closed: the next file to be opened would get its number.
            log.discard(descriptor)
            setattr(sys, name, os.fdopen(descriptor, "w" if descriptor else "r"))
    # Anything that a library or the user's code prints must not end up in the summary.
    stdout = sys.stdout
    on_stop_signals(signal.default_int_handler)
    log.take_over()
    code, as_json, result = 0, False, None
    with log.Reporter() as reporter:
        try:
            given = parse(sys.argv[1:])
            sys.stdout = sys.stderr
            as_json, reporter.debug = given.pop("json", False), given.get("debug", False)
            options = _checked(given.pop("command"), given)
            reporter.debug = options.debug
            result = _execute(options)
            code = OarlockError.exit_code if getattr(result, "faults", 0) else 0
        except SystemExit as ending:
            if ending.code:
                raise
        except (Exception, KeyboardInterrupt) as error:
            for message in log.account_of(error):
                log.write(*message)
            code, result = _ending(error, reporter.debug), getattr(error, "result", None)
    if children := sys.modules.get("oarlock.runtime.child"):
        children.close_children()
    try:
        with suppress(BrokenPipeError):  # As after `| head`.
            if as_json and is_dataclass(result):
                print(json.dumps(asdict(result), default=str), file=stdout)  # type: ignore[arg-type]
            elif isinstance(result, HistoryResult):
                print(*map(log.printable, result.lines()), sep="\n", file=stdout)
            stdout.flush()
    except OSError as error:
        log.write(logging.ERROR, f"The result could not be printed: {error.strerror}.")
        code = code or OarlockError.exit_code
    with suppress(OSError):
        sys.stderr.flush()
    # Everything is closed by now. Unloading spaCy, Dask and Prefect would take another second.
    os._exit(code)


def _ending(error: BaseException, debug: bool) -> int:
    """The exit code. For an error that has no remedy of its own, say what to do."""
    if isinstance(error, OarlockError | KeyboardInterrupt):
        return getattr(error, "exit_code", Interrupted.exit_code)
    if not machine_fault(error):
        advice = "" if debug else " --debug shows where this happened."
        log.info(f"What was finished is kept, and the same command resumes.{advice}")
    return OarlockError.exit_code


def _checked(command: str, given: dict[str, Any]) -> spec.Command:
    if not issubclass(kind := spec.COMMANDS[command], spec.Job):
        return spec.checked(kind, given)
    from oarlock.run.job import make_job

    return make_job(given.pop("job", None), given, kind)


def _execute(options: spec.Command) -> Any:
    if isinstance(options, spec.Serve):
        from oarlock_flows.jobs import serve_job

        return serve_job(options)
    if isinstance(options, spec.Worker):
        from oarlock.runtime.local import offer_workers

        return offer_workers(options)
    if isinstance(options, spec.Package):
        from oarlock.registry.wheel import package

        return package(options)
    if isinstance(options, spec.History):
        from oarlock.registry.versions import history, rollback

        return rollback(options) if isinstance(options, spec.Rollback) else history(options)
    if isinstance(options, spec.Export):
        hide_torch()
    if not isinstance(options, spec.Workers):
        return api.execute(options)
    from oarlock.runtime.slurm import SlurmTask
    from oarlock.runtime.workers import Gpus

    # Under `srun`, the first task works, and the others are its workers unless it has some.
    task, gpus, needs_workers = SlurmTask.current(), Gpus.of(options), options.cluster.is_local
    if task and task.number:
        return task.serve(gpus.count > 0) if needs_workers else None
    with task.lead(gpus.count > 0) if task and needs_workers else nullcontext() as client:
        return _work(replace(options, client=client))


def _work(options: spec.Workers) -> Any:
    if isinstance(options, spec.Doctor):
        from oarlock.doctor import doctor

        return doctor(options)
    if isinstance(options, spec.Job | spec.Train | spec.Audit) and not getattr(
        options, "base", None
    ):
        with suppress(OSError, ValueError):  # What is wrong with the config is said later.
            config = Path(options.config).read_text() if options.config else _generated(options)
            if not may_need_torch(
                config + json.dumps([options.overrides, getattr(options, "tries", None)]),
                options.code,
            ):
                hide_torch()
    if isinstance(options, spec.Job):
        from oarlock_flows.jobs import run_job

        return run_job(options)
    return api.execute(options)


def _generated(options: spec.Job | spec.Train | spec.Audit) -> str:
    """The config that the output folder keeps, or what a new one would hold that needs PyTorch."""
    given = [getattr(options, name, None) for name in ("encoder", "vectors")]
    is_large = (
        options.asks_for_gpus or any(given) or "encoder" in (getattr(options, "tries", None) or ())
    )
    if is_large or "://" in str(options.output):
        return "transformer"
    file = Path(options.output, "config.cfg")
    return file.read_text() if file.exists() else ""
