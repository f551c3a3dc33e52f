"""Which samples each step of each rank gets, and where a resumed run goes on. Nothing here reads a sample."""
