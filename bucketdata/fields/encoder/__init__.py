"""A pretrained model's input, and the tokenizer that makes it."""
