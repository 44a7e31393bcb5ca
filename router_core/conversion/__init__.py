"""Write a bundle in the formats of other programs."""
