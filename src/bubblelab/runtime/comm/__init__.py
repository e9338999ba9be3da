"""Messages between ranks: the order of the transfers, their transport, and their bytes."""
