"""The run, its loop, one step, and the objectives."""
