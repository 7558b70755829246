"""GA4GH TES 1.1, by which workflow engines submit work. A task is one container."""
