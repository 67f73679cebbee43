"""What a tokenizer, its chat template and a model's structure say, and how to run a model
without changing it.
"""
