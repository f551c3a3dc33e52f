"""What every other part builds on: samples and their fields, the index, array files and the machine."""
