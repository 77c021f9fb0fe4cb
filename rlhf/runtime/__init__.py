"""What a run needs around the maths: processes, batching, optimizers, checkpoints and logs."""
