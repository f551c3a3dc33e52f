"""Maps predictions back to the source's coordinates, and writes them to files."""
