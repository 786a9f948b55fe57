"""Model families, one file each. They know nothing of placement, formats or devices."""
