"""From data files to samples."""
