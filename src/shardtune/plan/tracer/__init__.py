"""Running the model's own code on meta tensors, to count the bytes that it allocates."""
