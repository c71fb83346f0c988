"""A user's own series: reading it from a file as people save it, and its classical forecasts."""
