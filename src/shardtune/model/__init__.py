"""Assembling the model that trains: build it, swap in our layers, shard it and load it."""
