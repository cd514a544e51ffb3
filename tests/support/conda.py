"""Other Pythons, and other systems' libraries, from conda-forge."""

from tests.support.builds import check, require


def create(prefix, *packages, platform=None):
    options = ["--platform", platform] if platform else []
    command = require("micromamba"), "create", "--yes", "--prefix", prefix, *options
    check(*command, "--override-channels", "--channel", "conda-forge", *packages)
    return prefix
