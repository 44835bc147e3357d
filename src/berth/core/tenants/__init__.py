"""What keeps namespaces from hurting one another: whom their work is charged to, and what their Quotas allow."""
