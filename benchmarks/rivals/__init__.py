"""Tunes RING's rivals, and puts them through invented facts."""
