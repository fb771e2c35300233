"""The fields of requests that several APIs share, and how they are checked."""
