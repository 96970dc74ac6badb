"""What is tuned for a kind of device. `generic` has the plain forms, and `cpu` and `gpu` override some."""
