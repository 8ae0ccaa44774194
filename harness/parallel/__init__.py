"""`parallelize`: a plan applied to a real module, with FSDP2, DTensor and checkpointing."""
