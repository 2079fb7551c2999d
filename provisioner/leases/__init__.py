"""Who has which GPU: claims and queue tickets in a folder that all users share, with no daemon or lock."""
