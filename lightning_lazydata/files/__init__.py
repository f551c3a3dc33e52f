"""The files that the package writes under `cache_dir`, and how it opens the user's."""
