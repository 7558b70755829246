"""Services: their files, their rules, and their place in the database."""
