"""Meshes, hosts, buckets and chip types."""
