"""What Hugging Face models need so that the rows of a packed batch stay apart. Nothing here imports transformers."""
