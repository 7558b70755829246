"""The first format. A new database is made from schema.py, so there is nothing to do here."""

revision = "1"
down_revision = None
