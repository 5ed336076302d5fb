"""The ranks, their devices, and spreading a model over them with FSDP2."""
