"""One module for each command. NAME_command.py holds the function NAME."""
