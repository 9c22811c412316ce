"""The operating system and the installation: files, processes, logs, cores and memory."""
