"""What the server has of builds outside the database: their logs, and the files that were uploaded for them."""
