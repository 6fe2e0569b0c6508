"""What this machine has: CPU features, caches, cores and CUDA. Imports no TVM.

This is an interface between our packages, and may change from release to release.
"""

from ._caches import cache_bytes
from ._cuda import cuda_folders, cuda_runtime
from ._features import ARCHITECTURE, FEATURES, cpu_features, missing_features
from ._threads import configure_tvm_threads, thread_count
