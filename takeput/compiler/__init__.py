"""From a kernel's key to compiled code. It runs on a miss in the cache, in a process of its own."""

from ._build import build, compiling_for_gpu, rules, scheduled, target_of
from ._server import serve
