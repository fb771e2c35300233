"""Each API: what it takes, and how it words a reply."""
