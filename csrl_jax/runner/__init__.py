"""Seeds, hyperparameter axes, devices, progress and checkpoints: where arrays meet the host."""
