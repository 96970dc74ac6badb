"""The attention kernels for TPUs, which Mosaic compiles."""
