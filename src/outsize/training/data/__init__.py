"""From the files that users bring to tokens, with those that are trained marked."""
