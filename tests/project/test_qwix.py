"""qwix quantises a norm by patching Flax's own class."""

import flax.linen as nn
import jax
import numpy as np
import pytest

from jax_deepnorm import linen
from tests.support import oracle


@pytest.mark.release
@pytest.mark.quick_compile
def test_qwix_quantises_our_layer_as_it_does_flaxs():
    import qwix

    def quantised(library):
        rule = qwix.QuantizationRule(weight_qtype="int8", act_qtype="int8")
        model = nn.Sequential([nn.Dense(12), library.LayerNorm(), nn.Dense(2)])
        model = qwix.quantize_model(model, qwix.OdmlQatProvider([rule]))
        return jax.jit(model.init_with_output)(jax.random.key(0), oracle.inputs((3, 12)).x)

    (y, variables), (expected, their_variables) = quantised(linen), quantised(nn)
    assert any("norm" in name for name in variables["quant_stats"])
    jax.tree.map(np.testing.assert_array_equal, (y, variables), (expected, their_variables))
