"""Arguments, gin parsing and printing."""
