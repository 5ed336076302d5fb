"""What a run shows: the progress bar, trackers, the plot and the model card."""
