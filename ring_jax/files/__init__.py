"""Writing files and folders safely, here or in a bucket."""
