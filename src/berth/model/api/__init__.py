"""What the API takes and returns, apart from manifests."""
