"""Files as names and bytes, on this machine or in a store."""
