"""Loading: from a name and the load flags to a graph, and a plan of where it goes in memory."""
