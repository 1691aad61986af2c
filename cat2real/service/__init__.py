"""The HTTP service, and the page on which people check its answers."""
