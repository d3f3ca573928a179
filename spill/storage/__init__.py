"""Raw blocks, and the files that hold them."""
