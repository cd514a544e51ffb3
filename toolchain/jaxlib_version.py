"""Which jaxlib to take XLA's FFI headers from.

Handlers that are built against old headers load in every newer jaxlib, but not the reverse. So it
is the oldest one that the user could install.
"""

import json
import subprocess
import sys
import sysconfig

from packaging.version import Version

FLOOR = "0.8.1"  # The oldest that the package supports.


def floor_has_a_wheel() -> bool:
    is_free_threaded = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))
    return sys.version_info < (3, 15) and not (is_free_threaded and sys.platform == "win32")


def installable_versions() -> list[Version]:
    """Those with a wheel for this Python and platform, or none if pip cannot reach its index."""
    command = sys.executable, "-m", "pip", "index", "versions", "--json", "--retries=1", "jaxlib"
    done = subprocess.run(command, capture_output=True)
    return [] if done.returncode else list(map(Version, json.loads(done.stdout)["versions"]))


def oldest_jaxlib() -> str:
    """A requirement. No specifier means "the oldest", so pip must be asked for the versions."""
    if floor_has_a_wheel():
        return f"jaxlib=={FLOOR}"
    supported = [version for version in installable_versions() if version >= Version(FLOOR)]
    return f"jaxlib=={min(supported)}" if supported else f"jaxlib>={FLOOR}"
