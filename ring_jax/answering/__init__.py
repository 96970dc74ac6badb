"""From a question to an answer. pipeline.py calls find.py, recite.py and read.py in order."""
