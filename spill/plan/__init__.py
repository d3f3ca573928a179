"""Plans: what the user asked for, and how it becomes operators."""
