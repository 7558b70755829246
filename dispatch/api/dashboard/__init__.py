"""The routes behind the dashboard. No reply grows with the queue or the pool."""
