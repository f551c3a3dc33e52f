"""Lists, cleans and verifies cache folders."""
