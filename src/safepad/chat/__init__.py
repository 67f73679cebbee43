"""What a chat template made of the rows' conversations, compared with what inference will give."""
