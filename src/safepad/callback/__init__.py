"""The Trainer's events, tied to the audit and the monitor."""
