"""One episode: its flow, its agents, their harnesses and their scoring."""
