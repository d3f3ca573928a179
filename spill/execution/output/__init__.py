"""The end of a plan: its rows encoded on several threads, and published whole."""
