"""Rows on their way from the tasks of one stage to those of the next."""
