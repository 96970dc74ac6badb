"""The one loop, and the three stages that it runs."""
