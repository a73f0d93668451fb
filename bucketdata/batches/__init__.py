"""Making a batch, and bringing it to a device."""
