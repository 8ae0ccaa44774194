"""Take a model from its own code, and find the layouts that its graph allows.

A flat graph comes from `tracer.py` or from `torch.export`. `model.py` runs the passes on it, in
order, and `cuts.py` gives the result at a job's batch and a layout's shards.
"""
