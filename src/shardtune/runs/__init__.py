"""A run's folder: its identity, its metrics, when it checkpoints, and how it resumes."""
