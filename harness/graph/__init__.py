"""The op graph: built from a model family or from written ops, with shapes from meta tensors."""
