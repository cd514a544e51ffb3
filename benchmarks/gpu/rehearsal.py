"""Lets a benchmark that needs a GPU run without one. Its figures then mean nothing."""

import argparse

import jax
import pytest

from tests.support import stand_ins


def parse(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """Reads the command line, and makes sure of a card or of the CUDA kernels' stand-in."""
    parser.add_argument("--rehearse", action="store_true", help="run on the CPU")
    options = parser.parse_args()
    jax.config.update("jax_platforms", "cpu" if options.rehearse else "cuda")
    if options.rehearse:
        stand_ins.pose_on_cpu("cuda", pytest.MonkeyPatch())
    return options
