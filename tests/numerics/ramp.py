"""One row of four, whose results the tests give to six places."""

import numpy as np

X, GX, GAMMA, BETA, DY = np.float32([[0, 1, 2, 3], [0] * 4, [1] * 4, [0] * 4, [1, 0, 0, 0]])
RAMP = {"x": X, "gx": GX, "gamma": GAMMA, "beta": BETA}


def assert_close(result, expected):
    np.testing.assert_allclose(result, expected, atol=2e-6)
