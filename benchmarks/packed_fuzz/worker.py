"""Tries the cases that stdin names, and answers each with a line of JSON. A limit ends it."""

import faulthandler
import importlib.util
import json
import os
import resource
import signal
import sys
import traceback
import warnings
from random import Random

_SECONDS = 30  # of processor time for a case, under AddressSanitizer too
_WAITING = 300  # seconds on the clock, for a case that only waits
MEMORY = 3 << 30  # bytes


def main(sanitized: str | None = None) -> None:
    """`sanitized` is a native module to use in place of the installed one."""
    if sanitized:  # the sanitizer reserves terabytes, and keeps a limit of its own
        spec = importlib.util.spec_from_file_location("hotcold.backends._native", sanitized)
        sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[spec.name])
        del os.environ["LD_PRELOAD"]  # the child that tries grammars has too little room for it
    else:
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))
        faulthandler.enable()
    from benchmarks.packed_fuzz.mutations import case_bytes
    from benchmarks.packed_fuzz.uses import Uses
    from hotcold import store

    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # libraries print too
    warnings.simplefilter("ignore", RuntimeWarning)  # of NumPy, about NaN
    faulthandler.register(signal.SIGPROF, chain=True)
    path = store.folder() / "case.hotcold"
    path.parent.mkdir(parents=True, exist_ok=True)
    for name in map(str.strip, sys.stdin):
        path.unlink(missing_ok=True)  # an earlier case may still map it
        path.write_bytes(case_bytes(name))
        signal.setitimer(signal.ITIMER_PROF, _SECONDS)
        faulthandler.dump_traceback_later(_WAITING, exit=True)
        uses, finding = Uses(path, Random(name)), None
        try:
            uses.try_all()
        except BaseException:  # a panic in Rust is no Exception
            finding = traceback.format_exc(-4)
        print(json.dumps([uses.passed, finding]), file=answers, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
