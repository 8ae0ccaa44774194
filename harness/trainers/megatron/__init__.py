"""Megatron-LM, and NeMo on top of it."""
