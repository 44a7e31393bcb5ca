"""The paper's two synthetic sources (A.3), written by a model behind an endpoint."""
