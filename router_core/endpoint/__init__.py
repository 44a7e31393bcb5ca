"""Asking a model behind an OpenAI-compatible endpoint for JSON: the judge, the tagger, the generators."""
