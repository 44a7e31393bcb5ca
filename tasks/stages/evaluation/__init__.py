"""From adapters to answers and scores, and topic tags to measure clusters with."""
