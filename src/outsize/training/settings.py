from outsize.options.training import Settings as Settings

Settings.parse = Settings  # type: ignore[attr-defined]
