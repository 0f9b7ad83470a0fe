"""The `oarlock` command: exit codes, signals, and errors without tracebacks."""

import json
import os
import signal
import sys
from typing import NoReturn

from oarlock import progress
from oarlock.errors import GateFailed, Interrupted, OarlockError
from oarlock.runtime.signals import on_stop_signals
from oarlock_flows.arguments import parse
from oarlock_flows.commands import execute


def main() -> NoReturn:
    # Anything that a library or the user's code prints must not end up in the summary.
    stdout = sys.stdout
    on_stop_signals(signal.default_int_handler)
    code, as_json, summary = 0, False, None
    try:
        options = parse(sys.argv[1:])
        sys.stdout = sys.stderr
        as_json = options.pop("json", False)
        summary = execute(options.pop("command"), options)
        code = OarlockError.exit_code if summary and summary.get("faults") else 0
    except GateFailed as error:
        progress.say(str(error))
        code, summary = error.exit_code, error.summary
    except Interrupted as error:
        progress.say(str(error))
        code = error.exit_code
    except OarlockError as error:
        progress.say(f"Error: {error}")
        code = error.exit_code
    except KeyboardInterrupt:
        progress.say("Interrupted. The same command resumes.")
        code = Interrupted.exit_code
    except OSError as error:
        progress.say(f"Error: {error}. What was finished is kept, and the same command resumes.")
        code = OarlockError.exit_code
    if as_json and summary is not None:
        print(json.dumps(summary, default=str), file=stdout)
    if children := sys.modules.get("oarlock.runtime.child"):
        children.close_children()
    stdout.flush()
    sys.stderr.flush()
    # Everything is closed by now. Unloading spaCy, Dask and Prefect would take another second.
    os._exit(code)
