"""The Tinker API: training and sampling of adapters, for `outsize serve --train-dir`."""
