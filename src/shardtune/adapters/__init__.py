"""LoRA: the adapter, which modules get one, and PEFT's files."""
