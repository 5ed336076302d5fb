"""The format of a training checkpoint, and writing and reading one."""
