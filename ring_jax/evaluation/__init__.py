"""The one scorer: matching, judges, intervals and the report."""
