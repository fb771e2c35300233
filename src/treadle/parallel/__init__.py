"""Running one model on several devices, with a process for each."""
