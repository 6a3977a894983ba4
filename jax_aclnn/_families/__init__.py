"""Each family owns the shapes, batching and kernel launches of its operators."""
