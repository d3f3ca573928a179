"""Moving and cutting batches of plain types."""
