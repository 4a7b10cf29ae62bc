"""Reads the arguments of a call to vLLM's connector factory that is under way.

vLLM gives a plugin no configuration: it calls a registry entry without arguments, and imports a module path. Which
connector is right can depend on the options, so they are read from the call stack, and vLLM's code stays as it is.
"""

import inspect
import sys
import traceback
from collections.abc import Callable
from typing import Any


def arguments_of(function: Callable[..., Any]) -> dict[str, Any]:
    """The arguments, by name, of the innermost call of `function` on this thread. Empty if there is none."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return next((dict(frame.f_locals) for frame in frames if frame.f_code is function.__code__), {})


def is_called_by(function: Callable[..., Any]) -> bool:
    """Whether `function` is the direct caller of the function that calls this one."""
    return sys._getframe(2).f_code is function.__code__
