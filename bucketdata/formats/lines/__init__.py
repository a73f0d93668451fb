"""The lines and cells that `conll`, `columns` and `text` share."""
