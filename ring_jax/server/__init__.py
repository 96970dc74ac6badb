"""`ring serve`: the HTTP routes, the loop that batches their work, and the page."""
