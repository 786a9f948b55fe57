"""Weight layouts. docs/formats.md describes their bytes."""
