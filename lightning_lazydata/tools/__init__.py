"""Reports on data, its loading and its cache. Each is a dataclass, whose `str` is its text."""
