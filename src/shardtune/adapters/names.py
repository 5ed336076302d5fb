"""The names of trained parameters: ours, and PEFT's."""


def logical_name(name: str) -> str:
    """`lm_head.slabs.3.weight` is part of `lm_head.weight`."""
    path, is_slab, _ = name.partition(".slabs.")
    return f"{path}.weight" if is_slab else name
