"""Text in, text out: deciding, finding, reciting, verifying, picking and reading."""
