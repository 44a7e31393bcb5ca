"""Request JSON from a model behind an OpenAI-compatible API, for the judge, the tagger and synthesis."""
