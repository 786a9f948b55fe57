from outsize.options.training import Settings as Settings
