"""Training one network: its phases, batches, optimizers, checkpoints and post-processing."""
