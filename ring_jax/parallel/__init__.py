"""Devices and hosts: the mesh, sharding, what each chip has, and what a job needs of it."""
