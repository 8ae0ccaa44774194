"""Run a plan for real, on `torch.distributed`."""
