"""One file for each command of `shardtune`."""
