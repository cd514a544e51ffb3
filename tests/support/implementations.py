"""A pytest plugin that gives the `implementation` fixture its values, by three rules.

1. A test in tests/numerics runs on every backend. The marker `own_kernels` is for promises that
   the vendor does not make. Ascend has one lowering and two routes to the card, and the second runs
   where the marker is `both_routes`.
2. Any other test runs on those that it names, with `on(...)` at a case, a test or a module.
3. A case is `slow` unless its backend is "cpu" or "xla" in tests/numerics, or "cpu" in
   tests/transforms. In other folders, the backend does not decide that.

`--implementation` and `--hardware` run each test on all that it could run on, named or not, and
leave out the tests that take no backend.
"""

import pytest

on = pytest.mark.on

# "gpu_jnp" is what "xla" lowers to on a GPU. There `deep_norm` and its gradient have formulas that
# the two primitives lack, so for tests marked `primitives`, "gpu_grad" puts those in their place.
# "resident" is Ascend's plugin route, with native/platforms.cc in the plugin's place.
BACKENDS = ("xla", "cpu", "gpu_jnp", "gpu_grad", "cuda", "ascend", "resident")
ON_HARDWARE = {"cuda": ("xla", "gpu_grad", "cuda"), "ascend": ("ascend", "resident")}
EVERY = tuple(name for name in BACKENDS if name != "gpu_grad")
WITH_HANDLERS = ("cpu", "cuda", "ascend", "resident")
_QUICK = {"numerics": ("cpu", "xla"), "transforms": ("cpu",)}
_ASCEND = ("ascend", "resident")


def pytest_addoption(parser):
    parser.addoption("--hardware", choices=ON_HARDWARE, help="run the backends on a real device")
    parser.addoption("--implementation", help="run each test on these alone, such as xla,cuda")


def _candidates(config):
    every = ON_HARDWARE.get(config.option.hardware, BACKENDS)
    chosen = config.option.implementation.split(",") if config.option.implementation else every
    if unknown := set(chosen) - set(every):
        raise pytest.UsageError(f"{unknown} is not among {every}")
    return chosen


@pytest.hookimpl(trylast=True)  # So each case's name ends in its backend.
def pytest_generate_tests(metafunc):
    if "implementation" in metafunc.fixturenames:
        metafunc.parametrize("implementation", _candidates(metafunc.config), indirect=True)


def _can_run(item, name):
    marked = {marker.name for marker in item.iter_markers()}
    if name in _ASCEND and "own_kernels" in marked:
        return False
    if name == "gpu_grad" and "primitives" not in marked:
        return False
    if "gpu_formulas" in marked:
        return name == ("xla" if item.config.option.hardware == "cuda" else "gpu_jnp")
    return name in WITH_HANDLERS or "handlers" not in marked


def _named(item):
    marker = item.get_closest_marker("on")
    if (item.path.parent.name == "numerics") == bool(marker):
        raise pytest.UsageError(
            f"{item.nodeid}: use on(...) outside tests/numerics, and only there"
        )
    if marker and (unknown := set(marker.args) - set(BACKENDS)):
        raise pytest.UsageError(f"{item.nodeid}: {unknown} is not among {BACKENDS}")
    if marker:
        return marker.args
    return BACKENDS if item.get_closest_marker("both_routes") else set(BACKENDS) - {"resident"}


@pytest.hookimpl(tryfirst=True)  # Before `-m` reads the markers.
def pytest_collection_modifyitems(config, items):
    everywhere = config.option.hardware or config.option.implementation

    def runs(item):
        if "implementation" not in item.fixturenames:
            return not everywhere
        name = item.callspec.params["implementation"]
        return _can_run(item, name) and (name in _named(item) or everywhere)

    items[:] = filter(runs, items)
    for item in items:
        folder = item.path.parent.name
        if folder in ("api", "fuse", "transforms"):
            item.add_marker("versioned")
        if folder == "fuse":
            item.add_marker("autodiff")
        if "implementation" in item.fixturenames and not everywhere:
            name = item.callspec.params["implementation"]
            if name not in _QUICK.get(folder, BACKENDS):
                item.add_marker("slow")
