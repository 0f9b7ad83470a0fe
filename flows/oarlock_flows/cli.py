"""The `oarlock` command: what each command does, exit codes, and errors without tracebacks."""

import json
import logging
import os
import signal
import sys
import threading
from contextlib import ExitStack, suppress
from dataclasses import asdict, is_dataclass, replace
from functools import partial
from typing import Any, NoReturn

from oarlock import api, log, spec
from oarlock.errors import OarlockError, machine_fault
from oarlock.patches.imports import collect_seldom, hide_torch, keep_pandas_unloaded
from oarlock.results import DecisionResult, DriftResult, HistoryResult
from oarlock.runtime.signals import on_stop_signals
from oarlock_flows.arguments import parse
from oarlock_flows.handover import Ending


def main() -> NoReturn:
    """Do the command that the arguments name, and end the process with its exit code."""
    for descriptor, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:  # Closed: the next file to be opened would get its number.
            log.discard(descriptor)
            setattr(sys, name, os.fdopen(descriptor, "w" if descriptor else "r"))
    on_stop_signals(signal.default_int_handler)
    log.take_over()
    collect_seldom()
    with log.Reporter():
        invocation = _Invocation()
        invocation.leave(Ending.of(invocation.execute))


class _Invocation:
    """One use of the command, from its arguments to the end of its process."""

    def __init__(self) -> None:
        self._stdout = sys.stdout
        self._as_json = False
        self._stack = ExitStack()
        self._leaving = threading.Lock()

    def execute(self) -> Any:
        """Parse the arguments and do the work."""
        reporter = log.reporter()
        try:
            given = parse(sys.argv[1:])
        except SystemExit:  # argparse has printed the help or the version.
            return None
        # Anything that a library or the user's code prints must not end up in the summary.
        sys.stdout = sys.stderr
        self._as_json, reporter.debug = given.pop("json", False), given.get("debug", False)
        options = _checked(given.pop("command"), given)
        reporter.debug = options.debug
        with self._stack:
            if isinstance(options, spec.Workers):
                result = self._on_workers(options)
            else:
                result = _without_workers(options)
        if isinstance(result, DecisionResult | DriftResult):
            from oarlock_flows.events import emit_result, tell_standing_server

            tell_standing_server(partial(emit_result, result.job, result))
        return result

    def leave(self, ending: Ending) -> NoReturn:
        """Close what is open, say how the work has ended, and end the process, from any thread."""
        self._leaving.acquire()
        with suppress(Exception):
            self._stack.close()
        if ending.error is not None:
            _explain(ending.error)
        if children := sys.modules.get("oarlock.runtime.child"):
            children.close_children()
        code = ending.exit_code
        try:
            with suppress(BrokenPipeError):  # As after `| head`.
                self._print(ending.result)
        except OSError as error:
            log.write(logging.ERROR, f"The result could not be printed: {error.strerror}.")
            code = code or OarlockError.exit_code
        with suppress(OSError):
            sys.stderr.flush()
        # Everything is closed by now. Unloading spaCy, Dask and Prefect would take another second.
        os._exit(code)

    def _print(self, result: Any) -> None:
        if self._as_json and is_dataclass(result) and not isinstance(result, type):
            print(json.dumps(asdict(result), default=str), file=self._stdout)
        elif isinstance(result, HistoryResult):
            print(*map(log.printable, result.lines()), sep="\n", file=self._stdout)
        self._stdout.flush()

    def _on_workers(self, options: spec.Workers) -> Any:
        """Under `srun`, the first task works, and the others are its workers unless it has some."""
        from oarlock.runtime.slurm import SlurmTask
        from oarlock.runtime.workers import Gpus

        task, has_gpus = SlurmTask.current(), Gpus.of(options).count > 0
        if task and task.number:
            return task.serve(has_gpus) if options.cluster.is_local else None
        if task and options.cluster.is_local:
            client = self._stack.enter_context(task.lead(has_gpus, options.dashboard))
            options = replace(options, client=client, dashboard=False)
        if isinstance(options, spec.Doctor):
            from oarlock.doctor import doctor

            return doctor(options)
        if isinstance(options, spec.Job | spec.Train | spec.Audit):
            from oarlock.train.outlook import Outlook

            if not Outlook.of(options).may_use_torch:
                hide_torch()
                keep_pandas_unloaded()
        if isinstance(options, spec.Job):
            from oarlock_flows.run import run_job

            return run_job(options, self._stack, self.leave)
        return api.execute(options)


def _explain(error: BaseException) -> None:
    """Say what has happened. For an error that has no remedy of its own, say what to do."""
    for level, message in log.account_of(error):
        log.write(level, message)
    if not isinstance(error, OarlockError | KeyboardInterrupt) and not machine_fault(error):
        advice = "" if log.reporter().debug else " --debug shows where this happened."
        log.info(f"What was finished is kept, and the same command resumes.{advice}")


def _checked(command: str, given: dict[str, Any]) -> spec.Command:
    if not issubclass(kind := spec.COMMANDS[command], spec.Job):
        return spec.checked(kind, given)
    from oarlock.run.job import make_job

    return make_job(given.pop("job", None), given, kind)


def _without_workers(options: spec.Command) -> Any:
    if isinstance(options, spec.Serve):
        from oarlock_flows.serve import serve_jobs

        return serve_jobs(options)
    if isinstance(options, spec.Worker):
        from oarlock.runtime.local import offer_workers

        return offer_workers(options)
    if isinstance(options, spec.Package):
        from oarlock.registry.wheel import package

        return package(options)
    if isinstance(options, spec.Rollback):
        from oarlock.registry.decisions import rollback

        return rollback(options)
    if isinstance(options, spec.Promote):
        from oarlock.registry.decisions import promote

        return promote(options)
    if isinstance(options, spec.History):
        from oarlock.registry.history import history

        return history(options)
    hide_torch()
    return api.execute(options)
