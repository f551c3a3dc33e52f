"""Builds the shards that a cache lacks, in local processes or on a cluster."""
