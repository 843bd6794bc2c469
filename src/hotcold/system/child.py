"""Calls a function in a process that has limits, and can be lost."""

import json

from hotcold.system import child_script
from hotcold.system.child_script import GREETING, Limits
from hotcold.system.scripts import start_script

__all__ = ["Limits", "call_in_child"]


def call_in_child(function: str, texts: list[str], limits: Limits) -> list[str | None]:
    """What `function`, named as "module:name", gives for the first of `texts`, one at least.
    The last is None if its call broke a limit, or ended the process in any other way.

    Another thread watches the limits, so native code must let go of the interpreter's lock.
    """
    order = json.dumps([function, texts, limits], ensure_ascii=False).encode()
    with start_script(child_script.__file__, {}, keep_errors=True) as child:
        try:
            output, errors = child.communicate(order)
        finally:
            child.kill()
    # Each system has its own exit status for a crash, but none before the greeting is a text's.
    _, greeted, answers = output.partition(GREETING)
    if not greeted:
        cause = errors.decode(errors="replace").strip()[-300:] or f"exit status {child.returncode}"
        raise RuntimeError(f"the process for {function} failed: {cause}")
    *lines, _ = answers.split(b"\n")  # a line without its end was cut off
    results = [json.loads(line) for line in lines]
    return results if child.returncode == 0 else [*results, None]
