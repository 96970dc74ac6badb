"""What carries a training run from its inputs to its folder, and resumes it."""
