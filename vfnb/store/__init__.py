"""Output folders on disk: their files, reading them and writing them."""
