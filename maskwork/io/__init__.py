"""Files, object stores, the model hub and versioned manifests."""
