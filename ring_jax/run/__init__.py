"""The run folder: manifest, checkpoints and the writer's lease."""
