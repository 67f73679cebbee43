"""Running the user's dataset and collator apart from the run, so that they cannot change it."""
