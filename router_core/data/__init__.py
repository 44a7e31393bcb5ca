"""The sample record, file readers and splits."""
