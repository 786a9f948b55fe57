"""A trainer beside a serving engine: several clients' adapters over one copy of the base."""
