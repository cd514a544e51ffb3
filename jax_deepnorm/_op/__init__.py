"""What the operation is: its signatures, its options, its formulas and dropout's mask."""
