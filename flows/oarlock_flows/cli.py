"""The `oarlock` command: exit codes, signals, and errors without tracebacks."""

import json
import os
import signal
import sys
from typing import NoReturn

from oarlock import progress
from oarlock.errors import Interrupted, OarlockError
from oarlock_flows.arguments import parse
from oarlock_flows.commands import execute


def main() -> NoReturn:
    # Anything that a library or the user's code prints must not end up in the summary.
    stdout = sys.stdout
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    code = 0
    try:
        options = parse(sys.argv[1:])
        sys.stdout = sys.stderr
        as_json = options.pop("json", False)
        summary = execute(options.pop("command"), options)
        if as_json:
            print(json.dumps(summary, default=str), file=stdout)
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
    if children := sys.modules.get("oarlock.cluster.child"):
        children.close_children()
    stdout.flush()
    sys.stderr.flush()
    # Everything is closed by now. Unloading spaCy, Dask and Prefect would take another second.
    os._exit(code)
