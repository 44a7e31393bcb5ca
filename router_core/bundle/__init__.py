"""The bundle format: a trained router and its experts in one folder."""
