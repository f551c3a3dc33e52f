"""What commit ab2bab0, the second release, gave and stored."""
