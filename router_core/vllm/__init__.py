"""Everything that starts vLLM, talks to it or runs inside it."""
