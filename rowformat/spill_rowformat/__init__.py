"""Arrow columns to compact lazy rows and back, and normalised sort keys.

The supported way in is the `spill` package, which exports the public functions of `rows` and
`packed`. The other modules serve spill's own operators.
"""
