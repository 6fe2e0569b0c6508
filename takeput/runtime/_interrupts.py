"""Imports that a Ctrl-C must not cut short."""

import signal
import threading
from importlib import import_module
from types import ModuleType
from typing import Any


def import_uninterrupted(name: str) -> ModuleType:
    """Import a module, and only then act on a Ctrl-C.

    A module that registers things with PyTorch or TVM fails when it runs a second time.
    """
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        return import_module(name)
    held: list[tuple[int, Any]] = []
    signal.signal(signal.SIGINT, lambda number, frame: held.append((number, frame)))
    try:
        return import_module(name)
    finally:
        signal.signal(signal.SIGINT, handler)
        if held:
            handler(*held[0])
