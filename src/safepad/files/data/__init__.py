"""From the files that `--data` names to one dataset with TRL's column names."""
