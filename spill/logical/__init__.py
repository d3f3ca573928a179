"""What the user asked for, as immutable nodes that only describe their rows."""
