"""What the op means to JAX: its signatures, its formulas and its transform rules."""
