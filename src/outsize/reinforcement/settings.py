from outsize.options.rl import RlSettings as RlSettings
