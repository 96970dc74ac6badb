"""What runs where: the devices at hand, and what a TPU slice would need."""
