"""Sessions: opening them, their private records, their keepers, and ending them."""
