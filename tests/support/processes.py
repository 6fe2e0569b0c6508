import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def python(*arguments, cwd=ROOT, timeout=300, **environment):
    """A fresh interpreter, without the thread settings that this one has gathered."""
    inherited = {key: value for key, value in os.environ.items() if not key.startswith("TVM_")}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(
        command,
        cwd=cwd,
        env=inherited | environment,
        capture_output=True,
        text=True,
        timeout=timeout,
    )


def run_python(script, **environment):
    result = python("-c", script, **environment)
    assert result.returncode == 0, result.stderr
    return result.stdout
