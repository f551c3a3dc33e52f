"""From rows of an index to a finished batch: fetch, plan, execute, collate, and the device stage."""
