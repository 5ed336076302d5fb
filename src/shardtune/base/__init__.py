"""The pretrained model: its config, its files, its tensors' names and its family."""
