"""What the user is shown: notices, progress bars, charts and the timeline of a profile."""
