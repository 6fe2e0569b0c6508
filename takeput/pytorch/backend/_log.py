"""The log of what was fused, what was left to PyTorch, and why."""

import atexit
import logging
import os
import threading

log = logging.getLogger("takeput.backend")
if os.environ.get("TAKEPUT_LOG_FUSION"):
    _handler = logging.StreamHandler()
    _handler.setFormatter(logging.Formatter("takeput: %(message)s"))
    log.addHandler(_handler)
    log.setLevel(logging.INFO)

_has_seen_a_graph = threading.Event()
note_graph = _has_seen_a_graph.set


@atexit.register
def _report_no_graph() -> None:
    if not _has_seen_a_graph.is_set():
        log.info("no graph reached the back end; TORCH_LOGS=graph_breaks shows what Dynamo skipped")
