"""What `deepnet` needs to scale a model's initial parameters."""
