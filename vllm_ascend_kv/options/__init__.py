"""Every option, variable and configuration file that operators write, and the table of old names and keys."""
