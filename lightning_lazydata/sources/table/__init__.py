"""The `table` source: CSV, TSV, JSONL and Parquet."""
