"""What a tokenizer, its chat template and a model's structure say, without running the model."""
