"""Questions of the kinds that people type, on two real manuals."""
