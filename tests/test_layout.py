"""What import-linter cannot say: an underscored module belongs to the package that holds it."""

import ast
import subprocess
import sys
from importlib.util import resolve_name

import pytest

from .support.processes import ROOT

PACKAGES = ("topi", "schedules", "relay_ops", "takeput")


def trespasses(source, package):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom):
            origin = resolve_name("." * node.level + (node.module or ""), package)
            names = [f"{origin}.{alias.name}" for alias in node.names]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        for name in names:
            owner, is_private, _ = name.replace(".__", ".").partition("._")
            if (
                is_private
                and name.startswith(PACKAGES)
                and not f"{package}.".startswith(f"{owner}.")
            ):
                yield name


@pytest.mark.quick
def test_no_package_imports_anothers_private_module():
    files = [path.relative_to(ROOT) for name in PACKAGES for path in (ROOT / name).rglob("*.py")]
    found = {x: list(trespasses((ROOT / x).read_text(), ".".join(x.parent.parts))) for x in files}
    assert not {path: names for path, names in found.items() if names}
    assert list(trespasses("from ..runtime._keys import Key", "takeput.arrays"))


def test_another_system_is_refused_by_name():
    script = "import sys; sys.platform = 'darwin'; import takeput"
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert "ImportError: takeput runs only on Linux, and this system is darwin" in done.stderr
