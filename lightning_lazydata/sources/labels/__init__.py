"""Parses labels and names classes."""
