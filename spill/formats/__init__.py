"""File formats. Each is a folder, and `registry.py` lists them."""
