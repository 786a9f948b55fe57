"""The machine as a process meets it: files, cores, memory and their sizes."""
