"""Raw blocks, and the container that holds them in a file."""
