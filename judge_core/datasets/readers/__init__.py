"""Row readers, one module per file type."""
