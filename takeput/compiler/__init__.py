"""Compiles a kernel from its key. It runs on a cache miss, in a process of its own."""

from ._build import build, compiling_for_gpu, rules, scheduled, target_of
from ._server import serve
